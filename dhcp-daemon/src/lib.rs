//! The dhcp plugin and its daemon.
