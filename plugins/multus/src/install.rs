//! `install_multus`: puts the plugin on the host.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use braid_host::file::FileError;
use braid_host::install::Installer;
use braid_host::program::OWN_EXECUTABLE;

use crate::settings::{SHIM, THIN};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Thin,
    Thick,
}

/// Installs multus or multus-shim, and passthru. A copy that is running is not disturbed.
#[derive(clap::Parser)]
#[command(name = "install_multus")]
struct Flags {
    /// Which plugin to install
    #[arg(short = 't', long = "type")]
    mode: Mode,
    /// The host's folder of CNI plugins
    #[arg(short, long, value_name = "DIR", default_value = "/host/opt/cni/bin")]
    dest_dir: PathBuf,
}

pub(crate) fn main() -> ExitCode {
    let Flags { mode, dest_dir } = braid_service::flags::parse();
    if !dest_dir.is_dir() {
        eprintln!("{} is not a folder; mount the host's CNI plugins there or set --dest-dir", dest_dir.display());
        return ExitCode::FAILURE;
    }
    let plugin = match mode {
        Mode::Thin => THIN,
        Mode::Thick => SHIM,
    };
    install(&dest_dir, plugin)
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn install(dir: &Path, plugin: &str) -> Result<(), FileError> {
    let installer = Installer::open(dir)?;
    for name in [plugin, "passthru"] {
        println!("{}", installer.install(Path::new(OWN_EXECUTABLE), name)?);
    }
    Ok(())
}
