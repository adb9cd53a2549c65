//! The one executable of the Whereabouts image. Its programs share an API client, which is most of each.

fn main() -> std::process::ExitCode {
    match braid_host::program::start().as_str() {
        "ip-reconciler" => braid_reconciler::run(),
        name => braid_ipam::run(name),
    }
}
