//! Reading a pod's claims and their slices from the API server. Nothing is watched, and nothing is kept between calls.

use std::borrow::Cow;
use std::time::Duration;

use braid_cluster::{Pager, Pod, Query};
use braid_cni::{Code, Error, Result};
use kube::Resource;
use kube::core::{ClusterResourceScope, NamespaceResourceScope, ObjectMeta};

use super::claims::{Claim, Claims, PodRequests, ResourceApi};
use super::slices::Pools;
use crate::api::Api;
use crate::deadline::Deadline;
use crate::pod::PodId;

/// For all of one pod's requests.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Names a kind for the pager. k8s-openapi has these only for a later Kubernetes than the earliest that Braid runs on.
macro_rules! kind {
    ($kind:ident, $plural:literal, $scope:ty) => {
        struct $kind(ObjectMeta);

        impl Resource for $kind {
            type DynamicType = ();
            type Scope = $scope;

            fn kind((): &()) -> Cow<'_, str> {
                stringify!($kind).into()
            }

            fn group((): &()) -> Cow<'_, str> {
                "resource.k8s.io".into()
            }

            fn version((): &()) -> Cow<'_, str> {
                "v1".into()
            }

            fn plural((): &()) -> Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.0
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.0
            }
        }
    };
}

kind!(ResourceClaim, "resourceclaims", NamespaceResourceScope);
kind!(ResourceSlice, "resourceslices", ClusterResourceScope);

struct Reader<'a> {
    api: &'a Api,
    deadline: Deadline,
}

/// Reads the pod anew, since the watch's copy has neither its claims nor its limits. `id` is that of its object.
pub(crate) fn read_claims(api: &Api, id: &PodId, deadline: Deadline) -> Result<Claims> {
    // A claim that gets no answer may turn out not to matter, and the plugins then still need their time.
    let deadline = deadline.within(Some(TIMEOUT.min(deadline.time_left() / 2)));
    let get = async |pager: &Pager| pager.get::<Pod, PodRequests>(Some(&id.namespace), &id.name).await;
    let pod = api.read(&format!("get pod {id}"), deadline, get)?.filter(|pod| pod.metadata.uid == id.uid);
    let gone = || Error::new(Code::UNKNOWN_CONTAINER, format!("pod {id} was deleted while its networks were added"));
    Ok(Claims::read(&pod.ok_or_else(gone)?, &Reader { api, deadline }))
}

impl ResourceApi for Reader<'_> {
    fn claim(&self, namespace: &str, name: &str) -> Result<Option<Claim>> {
        let get = async |pager: &Pager| pager.get::<ResourceClaim, Claim>(Some(namespace), name).await;
        self.api.read(&format!("read ResourceClaim {namespace}/{name}"), self.deadline, get)
    }

    fn read_slices(&self, driver: &str, node: &str, pools: &mut Pools) -> Result<()> {
        let list = async |pager: &Pager| {
            pools.reset();
            // A slice with nodeSelector, allNodes or perDeviceNodeSelection has no node's name.
            for node in [node, ""].into_iter().skip(node.is_empty().into()) {
                let fields = format!("spec.driver={driver},spec.nodeName={node}");
                let query = Query { fields: Some(&fields), ..Query::default() };
                pager.each::<ResourceSlice, _>(query, |slice| pools.note(slice)).await?;
            }
            Ok(())
        };
        self.api.read(&format!("list the ResourceSlices of {driver}"), self.deadline, list)
    }
}
