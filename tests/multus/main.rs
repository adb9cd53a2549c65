//! Multus as a runtime and an operator meet it. Only `cluster` needs kubelets.

mod api_server;
mod attach;
mod bad_input;
mod chained;
mod cluster;
mod cluster_routes;
mod hot_plug;
mod ipam_claim;
mod limits;
mod migration;
mod node;
mod outage;
mod pod_text;
mod preload;
mod primaries;
mod repair;
mod resources;
mod runtime;
mod stable_mac;
mod stand_in;
mod sweep;
mod teardown;
mod thin;
mod timeouts;
mod verbs;
