//! Where the runtime would have plugins look for executables.

use std::path::PathBuf;

use braid_cni::Call;

/// The runtime's `CNI_PATH` and `PATH`. k3s, for one, has `iptables` only on the `PATH` that it gives its runtime.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct SearchPaths {
    pub(crate) cni_path: Vec<PathBuf>,
    /// Without it, plugins get this process's.
    pub(crate) path: Option<String>,
}

impl SearchPaths {
    /// Those of a process that the runtime has started for `call`.
    pub(crate) fn inherited(call: &Call) -> Self {
        Self { cni_path: call.path.clone(), path: None }
    }
}
