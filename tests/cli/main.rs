//! `kubectl braid` on files, on Braid's and upstream's records in a real API server, and on the local cluster.

mod allocator;
mod check_guards;
mod cluster;
mod conventions;
mod degraded;
mod identities;
#[allow(dead_code, reason = "the DHCP suite uses the rest")]
#[path = "../dhcp/lan.rs"]
mod lan;
mod lint;
mod lost_addresses;
mod output;
mod pod_needs;
mod ranges;
#[allow(dead_code, reason = "the reclaim suite uses the rest")]
#[path = "../reclaim/scene.rs"]
mod scene;
#[allow(unused, reason = "the DHCP suite uses the rest")]
#[path = "../dhcp/server.rs"]
mod server;
#[allow(dead_code, reason = "the Whereabouts suite uses the rest")]
#[path = "../whereabouts/site.rs"]
mod site;
mod status;
mod upstream;
#[allow(dead_code, reason = "the reclaim suite uses the rest")]
#[path = "../reclaim/vm.rs"]
mod vm;
