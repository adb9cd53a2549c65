//! The API server's client, with one pager and one watcher; trimmed views of pods and nodes; the custom resources.

mod client;
pub mod cryptography;
mod error;
mod events;
mod kubeconfig;
#[cfg(test)]
mod mock_server;
mod network_status;
mod node;
mod pager;
mod pod;
mod request;
mod resources;
mod transport;
mod view;
mod watcher;

pub use client::{ConnectError, Credentials, connect};
pub use error::{ApiError, Failure};
pub use events::{EventKind, Events, PodRef};
pub use k8s_openapi::api::networking::v1::ServiceCIDR;
pub use kubeconfig::{HostKubeconfig, KubeconfigError};
pub use network_status::{NETWORK_STATUS, NetworkStatus};
pub use node::{Node, NodeState, Taint};
pub use pager::{Meta, Object, Pager, Query};
pub use pod::{BROKEN_INTERFACES, Container, Phase, Pod};
pub use request::{request, request_until, with_limits};
pub use resources::*;
pub use watcher::{Change, watch, watch_changes};

/// The annotation on a mirror pod that holds the UID by which the runtime knows the static pod.
pub const MIRROR: &str = "kubernetes.io/config.mirror";
/// The taint by which an operator declares a node dead.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
