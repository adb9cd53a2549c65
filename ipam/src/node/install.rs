//! `install-whereabouts`: puts the plugin, its flat file and its first kubeconfig on the host.

use std::path::{Path, PathBuf};

use braid_cluster::{HostKubeconfig, KubeconfigError};
use braid_host::file;
use braid_host::install::Installer;
use braid_host::program::OWN_EXECUTABLE;
use braid_service::log;
use clap::Parser;
use serde_json::json;

use super::flat_file::FLAT_FILE;
use super::{Backend, Fatal};

/// Installs the whereabouts plugin on this node. The environment says where: see CNI_BIN_DIR and CNI_CONF_DIR.
#[derive(Parser)]
#[command(name = "install-whereabouts")]
struct Options {
    #[command(flatten)]
    log: log::Flags,
}

/// The plugin's files, as upstream's environment variables describe them.
pub(crate) struct Layout {
    /// `whereabouts.d`, in this process's view.
    dir: PathBuf,
    namespace: String,
    mode: u32,
}

impl Layout {
    pub(crate) fn from_env() -> Result<Self, Fatal> {
        let mode = variable("KUBECONFIG_MODE", "600");
        let parsed = u32::from_str_radix(&mode, 8).ok().filter(|mode| *mode <= 0o777);
        Ok(Self {
            dir: Path::new(&variable("CNI_CONF_DIR", "/host/etc/cni/net.d")).join("whereabouts.d"),
            namespace: variable("WHEREABOUTS_NAMESPACE", "kube-system"),
            mode: parsed.ok_or_else(|| format!("KUBECONFIG_MODE {mode:?} is not a mode such as 600"))?,
        })
    }

    pub(crate) fn flat_file(&self) -> PathBuf {
        self.dir.join(FLAT_FILE)
    }

    pub(crate) fn kubeconfig(&self) -> HostKubeconfig {
        let standard = HostKubeconfig::new(self.dir.join("whereabouts.kubeconfig"), "whereabouts");
        let ca_file = Some(variable("KUBE_CA_FILE", "")).filter(|path| !path.is_empty()).map(PathBuf::from);
        let ca_file = ca_file.or(standard.ca_file.clone()).filter(|_| variable("SKIP_TLS_VERIFY", "false") != "true");
        HostKubeconfig { namespace: Some(self.namespace.clone()), mode: self.mode, ca_file, ..standard }
    }

    /// Where the kubeconfig leads.
    pub(crate) fn backend(&self) -> Backend {
        let path = self.kubeconfig().path;
        let server = Backend::of(&path).map(|written| written.server).unwrap_or_default();
        Backend { kubeconfig: on_host(&path), server, namespace: self.namespace.clone() }
    }
}

/// Runs `install-whereabouts` with the process's arguments.
pub fn main() -> Result<(), Fatal> {
    let flags: Options = braid_service::flags::parse();
    log::init(&(&flags.log).into());
    let layout = Layout::from_env()?;
    let mut flat = json!({
        "datastore": "kubernetes",
        "kubernetes": {"kubeconfig": on_host(&layout.kubeconfig().path)},
        "configuration_path": on_host(&layout.dir),
        "reconciler_cron_expression": variable("WHEREABOUTS_RECONCILER_CRON", "30 4 * * *"),
    });
    match variable("WHEREABOUTS_STORAGE", "").as_str() {
        // The default is left unsaid, since the plugin of release 0.1.0 would refuse it.
        "" | "auto" => {}
        storage @ ("pool" | "per-address") => flat["storage"] = storage.into(),
        other => return Err(format!("WHEREABOUTS_STORAGE {other:?} is not auto, pool or per-address").into()),
    }

    // The executable comes last, so that it never runs without what it needs.
    match layout.kubeconfig().refresh() {
        Err(error @ KubeconfigError::NoCredential(_)) => tracing::warn!("{error}; no kubeconfig is written"),
        written => drop(written?),
    }
    file::write_if_changed(&layout.flat_file(), format!("{flat:#}\n").as_bytes(), layout.mode)?;
    let node = variable("NODENAME", "");
    if !node.is_empty() {
        file::write_if_changed(&layout.dir.join("nodename"), node.as_bytes(), layout.mode)?;
    }
    let installer = Installer::open(Path::new(&variable("CNI_BIN_DIR", "/host/opt/cni/bin")))?;
    tracing::info!("{}", installer.install(Path::new(OWN_EXECUTABLE), "whereabouts")?);
    tracing::info!("installed {}", layout.flat_file().display());
    Ok(())
}

fn variable(name: &str, default: &str) -> String {
    std::env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.to_owned())
}

/// The host's directories are mounted behind /host.
fn on_host(path: &Path) -> PathBuf {
    path.strip_prefix("/host").map_or_else(|_| path.to_owned(), |rest| Path::new("/").join(rest))
}
