//! Which cluster and namespace hold a network's objects.

use std::path::{Path, PathBuf};

use kube::config::Kubeconfig;
use serde::{Deserialize, Serialize};

/// A network may name a kubeconfig of its own, even for another cluster. The agent must leave such networks alone.
///
/// It is stored, in records and in the agent's greeting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Backend {
    /// The kubeconfig's path on the host.
    pub(crate) kubeconfig: PathBuf,
    /// The API server's URL.
    pub(crate) server: String,
    /// The namespace of the pools and reservations.
    pub(crate) namespace: String,
}

impl Backend {
    /// Reads the current context. `None` if the file is unusable; connecting with it then says why.
    pub(crate) fn of(kubeconfig: &Path) -> Option<Self> {
        let file = Kubeconfig::read_from(kubeconfig).ok()?;
        let context = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
        let context = context.context.as_ref()?;
        let cluster = file.clusters.iter().find(|named| named.name == context.cluster)?.cluster.as_ref()?;
        let namespace = context.namespace.clone().filter(|name| !name.is_empty()).unwrap_or("kube-system".into());
        Some(Self { kubeconfig: kubeconfig.to_owned(), server: cluster.server.clone()?, namespace })
    }

    /// Whether both lead to the same objects. One file stays the same backend when the server's address changes.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.namespace == other.namespace && (self.server == other.server || self.kubeconfig == other.kubeconfig)
    }
}
