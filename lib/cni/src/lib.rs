//! The CNI contract, for plugins and for runtimes.
