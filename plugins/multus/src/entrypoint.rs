//! `thin_entrypoint`: installs thin mode on a node, and keeps its config and credentials current.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use braid_cluster::HostKubeconfig;
use braid_cni::Version;
use braid_host::install::Installer;
use braid_host::program::OWN_EXECUTABLE;
use braid_service::{log, metrics, monitor};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use serde_json::json;

use crate::autoconfig::{self, AutoconfigError, ConfigWriter, HOST_MOUNTS, Health, PrimaryFinder, RenderedConfig};
use crate::catalog;
use crate::settings::{THIN, is_blank};

/// Installs the thin plugin, then follows the primary CNI's config and the service account's token.
#[derive(clap::Parser)]
#[command(name = "thin_entrypoint")]
#[group(skip)]
struct Flags {
    /// Where to install the plugin
    #[arg(long, value_name = "DIR", default_value = "/host/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where to write the runtime's config and the kubeconfig
    #[arg(long, value_name = "DIR", default_value = "/host/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// The executable to install [default: this one]
    #[arg(long, value_name = "FILE")]
    multus_bin_file: Option<PathBuf>,
    /// Do not install the plugin
    #[arg(long)]
    skip_multus_binary_copy: bool,
    /// A config to copy, or "auto" to generate one
    #[arg(long, value_name = "FILE", default_value = "auto")]
    multus_conf_file: PathBuf,
    /// Where to look for the primary CNI's config
    #[arg(long, value_name = "DIR", default_value = "/host/etc/cni/net.d")]
    multus_autoconfig_dir: PathBuf,
    /// The file name of the primary CNI's config [default: the first]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    multus_master_cni_file_name: String,
    /// The kubeconfig's path on the host
    #[arg(long, value_name = "FILE", default_value = "/etc/cni/net.d/multus.d/multus.kubeconfig")]
    multus_kubeconfig_file_host: PathBuf,
    /// The folder of on-disk network configs; a leading /host is dropped
    #[arg(long, value_name = "DIR")]
    multus_cni_conf_dir: Option<PathBuf>,
    /// The generated config's cniVersion [default: the primary's]
    #[arg(long, value_name = "VERSION")]
    cni_version: Option<String>,
    /// Run the primary with --cni-version too
    #[arg(long)]
    force_cni_version: bool,
    /// Let pods use only the networks of their own namespace and of the global ones
    #[arg(long)]
    namespace_isolation: bool,
    /// The global namespaces, separated by commas [default: default]
    #[arg(long, value_name = "LIST")]
    global_namespaces: Option<String>,
    /// A file on the host that each ADD waits for
    #[arg(long, value_name = "FILE")]
    readiness_indicator_file: Option<String>,
    /// A folder on the host to search for plugins first
    #[arg(long, value_name = "DIR")]
    additional_bin_dir: Option<String>,
    /// For keepClusterRoutes: the pods' ranges, separated by commas
    #[arg(long, value_name = "LIST")]
    cluster_cidr: Option<String>,
    /// For keepClusterRoutes: the Services' ranges, besides those of ServiceCIDR objects
    #[arg(long, value_name = "LIST")]
    service_cidr: Option<String>,
    /// For keepClusterRoutes: the addresses of the cluster's DNS
    #[arg(long, value_name = "LIST")]
    cluster_dns: Option<String>,
    /// For keepClusterRoutes: the ranges that stay on the primary, in place of all others
    #[arg(long, value_name = "LIST")]
    cluster_routes: Option<String>,
    /// How much the plugin logs
    #[arg(long, value_name = "LEVEL", ignore_case = true, value_parser = ["", "panic", "error", "warning", "verbose", "debug"])]
    multus_log_level: Option<String>,
    /// A file on the host for the plugin's log
    #[arg(long, value_name = "FILE")]
    multus_log_file: Option<String>,
    /// Whether the plugin logs to stderr
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    multus_log_to_stderr: bool,
    /// Name the generated network after the primary
    #[arg(long)]
    override_network_name: bool,
    /// Rename the primary's file to NAME.old
    #[arg(long)]
    rename_conf_file: bool,
    /// Ignored: the config stays, so that no pod starts without Multus during a restart
    #[arg(long = "cleanup-config-on-exit")]
    _cleanup_config_on_exit: bool,
    /// Do not follow changes of the primary's config
    #[arg(long)]
    skip_config_watch: bool,
    /// Have the plugin trust any API server
    #[arg(long)]
    skip_tls_verify: bool,
    /// Serve /healthz, /readyz and /metrics there
    #[arg(long, value_name = "[HOST]:PORT")]
    metrics_address: Option<String>,
    #[command(flatten)]
    log: log::Flags,
}

pub(crate) fn main() -> ExitCode {
    let flags: Flags = braid_service::flags::parse();
    log::init(&(&flags.log).into());
    log::announce("thin_entrypoint");
    braid_host::root::hide_in_messages(&[HOST_MOUNTS.as_ref()]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(flags))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(flags: Flags) -> Result<(), Box<dyn std::error::Error>> {
    let mut termination = std::pin::pin!(braid_service::termination()?);
    flags.cni_version.as_deref().map(str::parse::<Version>).transpose()?;
    if let Some(missing) = [&flags.cni_conf_dir, &flags.cni_bin_dir].into_iter().find(|dir| !dir.is_dir()) {
        return Err(format!("{} is not a folder; mount the host's there", missing.display()).into());
    }
    if !flags.skip_multus_binary_copy {
        let source = flags.multus_bin_file.as_deref().unwrap_or(Path::new(OWN_EXECUTABLE));
        let installed = Installer::open(&flags.cni_bin_dir)?.install(source, THIN)?;
        tracing::info!("{installed}");
    }
    let mut kubeconfig = HostKubeconfig::new(flags.cni_conf_dir.join("multus.d/multus.kubeconfig"), "multus");
    kubeconfig.ca_file.take_if(|_| flags.skip_tls_verify);
    kubeconfig.refresh()?;

    let health = Arc::new(Health::default());
    if let Some(address) = &flags.metrics_address {
        let (listener, health) = (monitor::listen(address).await?, Arc::clone(&health));
        tokio::spawn(monitor::serve(listener, metrics::registry("multus"), move || health.get()));
    }
    let labelling = Arc::clone(&health);
    let client = braid_cluster::connect(braid_cluster::Credentials::InCluster);
    tokio::spawn(crate::node_label::maintain(client, move || labelling.get().is_ok()));
    let mut finder =
        PrimaryFinder::new(&flags.multus_autoconfig_dir, &flags.multus_master_cni_file_name, flags.rename_conf_file);
    let mut writer = ConfigWriter::new(flags.cni_conf_dir.clone(), !flags.skip_config_watch);
    loop {
        let renewed = kubeconfig.refresh().map(drop).map_err(|error| error.to_string());
        let published = writer.refresh(|| flags.render(&mut finder)).map_err(|error| error.to_string());
        health.set(published.and(renewed));
        if tokio::time::timeout(writer.pause(), &mut termination).await.is_ok() {
            return Ok(());
        }
    }
}

impl Flags {
    fn render(&self, finder: &mut PrimaryFinder) -> Result<RenderedConfig, AutoconfigError> {
        if self.multus_conf_file != Path::new("auto") {
            return RenderedConfig::copy_of(&self.multus_conf_file);
        }
        let (_, mut primary) = finder.primary()?;
        let asked = self.cni_version.as_deref().filter(|text| !text.is_empty());
        if let Some(version) = asked.filter(|_| self.force_cni_version) {
            primary = catalog::with_version(&primary, version)?;
        }
        let version = asked.map_or(Ok(primary.version), str::parse)?;
        let name = if self.override_network_name { &primary.name } else { autoconfig::NETWORK_NAME };
        let on_host = |dir: &PathBuf| Path::new("/").join(dir.strip_prefix(HOST_MOUNTS).unwrap_or(dir));
        let members = [
            ("type", json!(THIN)),
            ("capabilities", json!(autoconfig::capabilities(&primary))),
            ("kubeconfig", json!(self.multus_kubeconfig_file_host.to_string_lossy())),
            ("confDir", json!(self.multus_cni_conf_dir.as_ref().map(|dir| on_host(dir).display().to_string()))),
            ("binDir", json!(self.additional_bin_dir)),
            ("namespaceIsolation", json!(self.namespace_isolation.then_some(true))),
            ("globalNamespaces", json!(self.global_namespaces)),
            ("readinessindicatorfile", json!(self.readiness_indicator_file)),
            ("clusterCIDR", json!(self.cluster_cidr)),
            ("serviceCIDR", json!(self.service_cidr)),
            ("clusterDNS", json!(self.cluster_dns)),
            ("clusterRoutes", json!(self.cluster_routes)),
            ("logLevel", json!(self.multus_log_level)),
            ("logFile", json!(self.multus_log_file)),
            ("logToStderr", json!(self.multus_log_to_stderr)),
            ("delegates", json!([primary.config])),
        ];
        let plugin = members.into_iter().filter(|(_, value)| !is_blank(value));
        let mut config = json!({"cniVersion": version, "name": name});
        // Version 1.0.0 of the specification did away with configs that are not lists.
        let file_name = if version >= Version::V1_0_0 {
            config["plugins"] = json!([plugin.collect::<serde_json::Value>()]);
            autoconfig::CONFLIST
        } else {
            plugin.for_each(|(key, value)| config[key] = value);
            autoconfig::CONF
        };
        Ok(RenderedConfig { file_name: file_name.into(), text: format!("{config:#}\n").into() })
    }
}
