//! Throwaway hosts, API servers and clusters for the tests and the benchmark.

mod api_server;
mod cluster;
mod cluster_pods;
mod cluster_shared;
mod cni;
mod host;
mod json;
mod node_tokens;
mod process;
mod programs;
mod relay;
mod snapshot;

pub use api_server::ApiServer;
pub use cluster::{Cluster, FabricProcess, NODES, RELEASE};
pub use cluster_pods::{BUSYBOX, ClusterPod};
pub use cluster_shared::SharedCluster;
pub use cni::{Cni, CniError, Outcome, in_parallel};
pub use host::{Host, Sandbox};
pub use json::{items, text};
pub use process::{Daemon, try_run, wait_for, wait_until};
pub use programs::{braid, braid_dir, built, go_plugins_dir, project, tool, unpacked};
pub use relay::{Loss, Relay, Tunnel};
pub use snapshot::EtcdSnapshot;
