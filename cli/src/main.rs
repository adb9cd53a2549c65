fn main() -> std::process::ExitCode {
    braid_cli::run(&braid_host::program::start())
}
