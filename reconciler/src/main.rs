fn main() -> std::process::ExitCode {
    braid_reconciler::run()
}
