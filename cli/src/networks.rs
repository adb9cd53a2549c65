//! The cluster's NetworkAttachmentDefinitions.

use braid_cluster::{ApiError, Failure, NetworkAttachmentDefinition};
pub(crate) use braid_reconciler::lint::{Definition, Definitions};

use crate::session::Session;

pub(crate) async fn load(session: &Session, namespace: Option<&str>) -> Result<Definitions, ApiError> {
    let keep = |object: NetworkAttachmentDefinition| {
        let definition = Definition::from_object(object);
        Some((definition.qualified_name(), definition))
    };
    session.list(namespace, "", keep).await.map(Definitions::from_iter)
}

/// Those of all namespaces, or for a tenant those of its own, which is then named.
pub(crate) async fn load_readable(session: &Session) -> Result<(Definitions, Option<&str>), ApiError> {
    match (load(session, None).await, session.namespace()) {
        (Err(error), own @ Some(_)) if error.failure == Failure::Forbidden => Ok((load(session, own).await?, own)),
        (all, _) => Ok((all?, None)),
    }
}
