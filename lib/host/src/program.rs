//! What every executable does first.

use std::ffi::OsString;
use std::path::Path;
use std::sync::OnceLock;

/// The release that this executable belongs to.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The running executable, even if its file has been replaced since.
pub const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// What a [launcher](crate::install) passes first. The kernel puts the launcher's own path after it.
pub(crate) const LAUNCHER_FLAG: &str = "--via";

/// The name and version of a FIPS build's cryptographic module, once it has started.
pub static FIPS_MODULE: OnceLock<String> = OnceLock::new();

/// What follows the version in the FIPS build's chart and image tags.
pub const FIPS_SUFFIX: &str = "-fips";

/// Prepares a process that may look up host names, and returns its [`name`]. Call it before starting any thread.
pub fn start() -> String {
    use_builtin_resolver();
    use_one_heap();
    name()
}

/// The name that the program was started under.
pub fn name() -> String {
    let invoked = std::env::args_os().next().unwrap_or_default();
    Path::new(&invoked).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The program's path and its arguments, without the two that a launcher adds.
pub fn arguments() -> impl Iterator<Item = OsString> {
    let is_launched = std::env::args_os().nth(1).is_some_and(|flag| flag == LAUNCHER_FLAG);
    std::env::args_os().take(1).chain(std::env::args_os().skip(if is_launched { 3 } else { 1 }))
}

/// Whether the first argument is `--version`, `-version` or `-v`.
pub fn asked_for_version() -> bool {
    arguments().nth(1).is_some_and(|flag| flag == "--version" || flag == "-version" || flag == "-v")
}

/// The answer to `--version`.
pub fn version_line(name: &str) -> String {
    let module = FIPS_MODULE.get().map(|module| format!("{FIPS_SUFFIX} ({module})")).unwrap_or_default();
    format!("{name} (Braid) {VERSION}{module}")
}

/// The line to report if the chart that started this container belongs to another release.
pub fn chart_mismatch() -> Option<String> {
    let chart = std::env::var("BRAID_CHART_VERSION").unwrap_or_default();
    (!chart.is_empty() && chart.trim_start_matches('v').trim_end_matches(FIPS_SUFFIX) != VERSION)
        .then(|| format!("this image is Braid {VERSION} but the chart is for {chart}; set the image's tag to match"))
}

/// Static glibc would load the NSS modules that the host's nsswitch.conf names, which were built for another glibc.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn use_builtin_resolver() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both arguments are NUL-terminated strings that live for ever, and glibc only reads them.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

/// glibc would give each thread a heap of its own, and keep them all. Braid's threads mostly wait, and seldom contend.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn use_one_heap() {
    // SAFETY: it takes two numbers, and no other thread is running yet.
    unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1) };
}

#[cfg(not(target_env = "gnu"))]
fn use_builtin_resolver() {}

#[cfg(not(target_env = "gnu"))]
fn use_one_heap() {}
