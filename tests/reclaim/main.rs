//! Reclaiming addresses: on a real API server where no kubelet matters, and otherwise on the local cluster.

mod agent;
mod cluster;
mod gate;
mod ipam_claims;
mod liveness;
mod program;
mod reconciler;
mod repair;
mod restriction;
mod scene;
mod silence;
#[allow(dead_code, reason = "the Whereabouts suite uses the rest")]
#[path = "../whereabouts/site.rs"]
mod site;
mod upstream;
mod vm;
