//! Files, locks, executables and sandboxes on a node.
