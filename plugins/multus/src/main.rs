fn main() -> std::process::ExitCode {
    braid_multus::run(&braid_host::program::start())
}
