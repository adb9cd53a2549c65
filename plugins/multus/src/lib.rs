//! Multus: the shim, the daemon and thin mode.
