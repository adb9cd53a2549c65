//! Braid's chart on nodes that differ from the local cluster's plain ones. `tests/lab/shapes.sh` has the shapes.

mod cgroup2;
mod chaining;
mod disk;
mod installer;
mod k3s;
mod lxc;
mod site;
