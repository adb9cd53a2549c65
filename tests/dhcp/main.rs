//! The dhcp plugin and its daemon, against real dnsmasq and Kea in namespaces.

mod cluster;
mod conflicts;
mod daemon;
mod events;
mod guest;
mod lan;
mod leases;
mod limits;
mod neighbours;
mod options;
mod packets;
mod probes;
mod routing;
mod server;
mod stand_in;
mod upstream;
mod verbs;
