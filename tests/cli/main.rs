//! `kubectl braid` on files, on upstream's records in a real API server, and on the local cluster.

mod answer;
mod cluster;
mod habits;
mod lint;
mod upstream;
