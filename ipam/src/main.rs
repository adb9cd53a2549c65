//! `whereabouts`, `ip-control-loop`, `node-slice-controller` and `install-whereabouts`, chosen by the name it is run as.

fn main() -> std::process::ExitCode {
    braid_ipam::run(&braid_host::program::start())
}
