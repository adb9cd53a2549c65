//! The chart, the images, the release files and set-up: rendered, built, and run on the local cluster.

mod dist;
mod install;
mod migration;
mod monitoring;
mod project;
mod render;
mod setup;
mod uninstall;
mod workload;
