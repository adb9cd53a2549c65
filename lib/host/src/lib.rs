//! Files, locks, executables and sandboxes on a node.

pub mod file;
pub mod install;
pub mod lock;
pub mod netns;
pub mod program;
pub mod root;
pub mod sandbox;
pub mod socket;
