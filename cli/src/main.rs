use std::process::ExitCode;

fn main() -> ExitCode {
    let name = braid_host::program::start();
    if let Err(error) = braid_cluster::cryptography::start() {
        eprintln!("{name}: {error}");
        return ExitCode::from(2);
    }
    braid_cli::run(&name)
}
