//! `kubectl braid` on files, on upstream's records in a real API server, and on the local cluster.

mod cluster;
mod conventions;
mod lint;
mod output;
mod upstream;
