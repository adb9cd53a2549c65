//! `kubectl braid` on files, on Braid's and upstream's records in a real API server, and on the local cluster.

mod allocator;
mod cluster;
mod conventions;
mod lint;
mod output;
#[allow(dead_code, reason = "the reclaim suite uses the rest")]
#[path = "../reclaim/scene.rs"]
mod scene;
#[allow(dead_code, reason = "the Whereabouts suite uses the rest")]
#[path = "../whereabouts/site.rs"]
mod site;
mod status;
mod upstream;
