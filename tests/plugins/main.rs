//! The reference plugins, as executables on throwaway hosts.

mod announcements;
mod bridge;
mod chained;
mod differential;
mod failures;
mod firewall;
mod flannel;
mod full_disk;
mod guest;
mod ipam;
mod lifecycle;
mod links;
mod live_migration;
mod node_access;
mod odd_nodes;
mod portmap;
mod probes;
mod repair;
mod rig;
mod routes;
mod snapshot;
mod stable_mac;
mod timeouts;
mod vlan_parents;
