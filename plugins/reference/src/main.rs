//! One executable that acts as whichever plugin it is named after.

use std::process::ExitCode;

fn main() -> ExitCode {
    braid_cni_plugins::run(&braid_host::program::name())
}
