//! The dhcp plugin and its daemon, against real dnsmasq and Kea in namespaces.

mod cluster;
mod daemon;
mod events;
mod guest;
mod lan;
mod leases;
mod options;
mod packets;
mod server;
mod upstream;
mod verbs;
