//! Whereabouts against a real API server. Each test has a namespace of its own, and its nodes have disks of their own.

mod agent;
mod allocation;
mod bad_input;
mod conflicts;
mod controller;
mod edits;
mod failover;
mod faults;
mod install;
mod limits;
mod node_ranges;
mod ordinals;
mod overlapping_ranges;
mod ownership;
mod site;
mod slices;
mod slow_server;
mod storage;
mod upstream;
mod verbs;
