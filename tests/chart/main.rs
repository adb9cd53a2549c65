//! The chart, the images, the release files and set-up: rendered, built, and run on the local cluster.

mod demo;
mod dist;
mod helm_controller;
mod install;
mod lifecycle;
#[cfg(target_arch = "x86_64")]
mod link_order;
mod migration;
mod monitoring;
mod new_nodes;
mod project;
mod render;
mod setup;
mod workload;
