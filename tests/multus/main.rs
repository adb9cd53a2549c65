//! Multus as a runtime and an operator meet it. Only `cluster` needs kubelets.

mod attach;
mod bad_input;
mod cluster;
mod hot_plug;
mod limits;
mod migration;
mod node;
mod outage;
mod pod_text;
mod primaries;
mod stand_in;
mod teardown;
mod thin;
mod verbs;
