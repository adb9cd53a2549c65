//! `multus-daemon`.

mod config;
mod limiter;
mod metrics;
mod node_access;
mod pod_reconciler;
mod queue;
mod repair;
mod sandboxes;
mod server;
mod service_ranges;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use braid_cluster::{Credentials, Pod};
use braid_cni::Verb;
use braid_host::root::{self, HostRoot};
use braid_service::{log, monitor, socket};
use kube::Client;
use kube::runtime::watcher;
use serde_json::Value;
use tokio::sync::Notify;

use self::config::Config;
use self::limiter::CallLimiter;
use self::metrics::Metrics;
use self::pod_reconciler::PodReconciler;
use crate::api::Api;
use crate::autoconfig::{ConfigWriter, HOST_MOUNTS, Health};
use crate::deadline::Deadline;
use crate::engine::{Engine, sweep};
use crate::fallback::FallbackConfig;
use crate::logging::LogKeys;
use crate::protocol;
use crate::search_paths::SearchPaths;
use crate::settings::Settings;
use crate::store::Store;

/// Within a pod's default grace period.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

/// Serves multus-shim, and keeps the runtime's CNI config in place.
#[derive(clap::Parser)]
#[command(name = "multus-daemon")]
struct Flags {
    /// The daemon's config
    #[arg(long, value_name = "FILE", default_value = "/etc/cni/net.d/multus.d/daemon-config.json")]
    config: PathBuf,
    /// Add and remove a running pod's interfaces when its annotation is edited
    #[arg(long)]
    hot_plug: bool,
    /// Only report the interfaces that went with their parent link, and do not make them again when it returns
    #[arg(long)]
    no_repair: bool,
    /// How to write a log line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: log::Format,
}

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Config(#[from] braid_cni::Error),
    #[error("{0}; outside a pod, set \"kubeconfig\" in the daemon's config")]
    Credentials(#[from] braid_cluster::ConnectError),
    #[error(transparent)]
    Socket(#[from] socket::BindError),
    #[error("cannot start: {0}")]
    System(#[from] std::io::Error),
}

struct Daemon {
    config: Config,
    host: HostRoot,
    api: Api,
    limiter: CallLimiter,
    metrics: Metrics,
    health: Health,
    /// Those of the runtime's config, for work that no runtime asked for.
    settings: Mutex<Arc<Settings>>,
    /// Those of the runtime's last call, for the same work.
    search_paths: Mutex<SearchPaths>,
}

pub(crate) fn main() -> ExitCode {
    let flags: Flags = braid_service::flags::parse();
    let Err(error) = start(&flags) else { return ExitCode::SUCCESS };
    // Logs may be off, or not yet set up.
    eprintln!("multus-daemon: {error}");
    ExitCode::from(if matches!(error, StartError::Socket(_)) { 3 } else { 1 })
}

fn start(flags: &Flags) -> Result<(), StartError> {
    let config = Config::load(&flags.config)?;
    let host = HostRoot::at(&config.chroot_dir);
    if host != HostRoot::default() {
        root::hide_in_messages(&[host.prefix(), HOST_MOUNTS.as_ref()]);
    }
    let options = LogKeys::new(&config.overlay.clone().into())?.options("verbose", true, &host);
    log::init(&log::Options { format: flags.log_format, ..options });
    log::announce("multus-daemon");
    for finding in config.warnings() {
        tracing::warn!("{finding} (in {})", flags.config.display());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(run(config, host, flags));
    runtime.shutdown_background();
    outcome
}

async fn run(config: Config, host: HostRoot, flags: &Flags) -> Result<(), StartError> {
    let termination = braid_service::termination()?;
    let settings = config.settings(&Value::Null)?;
    let node = match std::env::var("MULTUS_NODE_NAME") {
        Ok(name) if !name.is_empty() => name,
        _ => nix::unistd::gethostname().map_err(std::io::Error::from)?.to_string_lossy().to_lowercase(),
    };
    let kubeconfig = settings.kubeconfig.as_ref().filter(|_| !Api::is_in_pod());
    let client = braid_cluster::connect(Credentials::from_flag(kubeconfig)).await?;
    let listener = socket::bind(&config.socket_dir.join(protocol::SOCKET)).await?;

    let mut registry = braid_service::metrics::registry("multus");
    let metrics = Metrics::register(&mut registry);
    let remembered =
        FallbackConfig::load(&Store::at(host.locate(&settings.cni_dir))).and_then(FallbackConfig::into_search_paths);
    let usual = SearchPaths { cni_path: vec![Settings::default().bin_dir], path: None };
    let daemon = Arc::new(Daemon {
        search_paths: remembered.unwrap_or(usual).into(),
        api: Api::new(Ok(client.clone()), Some(&node)),
        limiter: CallLimiter::new(config.concurrency_limit(), metrics.queue_depth.clone()),
        settings: Mutex::new(settings.into()),
        health: Health::default(),
        config,
        host,
        metrics,
    });
    // A port that is taken must not cost the node its networking.
    match monitor::listen(&format!(":{}", daemon.config.metrics_port)).await {
        Ok(port) => {
            let daemon = Arc::clone(&daemon);
            tokio::spawn(monitor::serve(port, registry, move || daemon.health.get()));
        }
        Err(error) => tracing::error!("{error}; set \"metricsPort\" to a free port"),
    }
    start_background_work(&daemon, client, &node, flags.hot_plug)?;
    repair::start(&daemon, !flags.no_repair)?;

    tokio::select! {
        () = server::serve(&daemon, listener) => {}
        () = termination => {}
    }
    tracing::info!("shutting down; the runtime's config stays in place");
    if tokio::time::timeout(DRAIN_TIMEOUT, daemon.limiter.close()).await.is_err() {
        tracing::warn!("calls are still running; their records let a DEL finish them");
    }
    daemon.api.flush_events().await;
    Ok(())
}

fn start_background_work(daemon: &Arc<Daemon>, client: Client, node: &str, hot_plug: bool) -> std::io::Result<()> {
    let changed = Arc::new(Notify::new());
    let reconciler = PodReconciler::new(Arc::clone(daemon), hot_plug);
    tokio::spawn(Arc::clone(&reconciler).run(Arc::clone(&changed)));

    tokio::spawn(service_ranges::follow(Arc::clone(daemon), client.clone()));

    let labelling = Arc::clone(daemon);
    tokio::spawn(crate::node_label::maintain(std::future::ready(Ok(client.clone())), move || {
        labelling.health.get().is_ok()
    }));

    // A listing of any age comes from the API server's cache; a current one may cost a scan of every pod in etcd.
    let own_pods = watcher::Config::default().fields(&format!("spec.nodeName={node}")).any_semantic();
    let watching = Arc::clone(daemon);
    tokio::spawn(async move {
        let Api { pods, definitions, .. } = &watching.api;
        tokio::join!(
            pods.watch(kube::Api::<Pod>::all(client.clone()), own_pods, || changed.notify_one()),
            definitions.watch(client),
        )
    });

    let configuring = Arc::clone(daemon);
    std::thread::Builder::new().name("config".into()).spawn(move || configuring.maintain_config())?;
    let sweeping = Arc::clone(daemon);
    std::thread::Builder::new().name("sweep".into()).spawn(move || sweeping.sweep())?;
    std::thread::Builder::new().name("status".into()).spawn(move || {
        loop {
            let failed = reconciler.write_pending_statuses().inspect_err(|error| tracing::warn!("{error}")).is_err();
            std::thread::sleep(Duration::from_secs(if failed { 5 } else { 1 }));
        }
    })?;
    Ok(())
}

impl Daemon {
    fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn search_paths(&self) -> SearchPaths {
        self.search_paths.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set_search_paths(&self, paths: &SearchPaths) {
        self.search_paths.lock().unwrap_or_else(PoisonError::into_inner).clone_from(paths);
    }

    fn engine<'a>(&'a self, settings: &'a Settings, deadline: Deadline) -> Engine<'a> {
        Engine::new(settings, &self.host, Some(&self.api), &self.search_paths(), deadline)
    }

    fn sweep(&self) {
        let (mut sweeper, settings) = (sweep::Sweeper::default(), self.settings());
        self.engine(&settings, Deadline::of(Verb::Del, &settings)).store().remove_abandoned_locks();
        loop {
            let settings = self.settings();
            match sweeper.sweep(|| self.engine(&settings, Deadline::of(Verb::Del, &settings))) {
                Ok(left) => _ = self.metrics.gone_sandboxes.set(left.try_into().unwrap_or(i64::MAX)),
                Err(error) => tracing::warn!("{error}"),
            }
            self.api.definitions.evict_unused();
            std::thread::sleep(sweep::INTERVAL);
        }
    }

    /// Polls, since that also sees through renames, symbolic links and mounts that inotify does not.
    fn maintain_config(&self) {
        let mut finder = self.config.finder();
        let mut writer = ConfigWriter::new(self.config.cni_config_dir.clone(), !self.config.skip_config_watch);
        loop {
            let published = writer.refresh(|| {
                let rendered = self.config.render(&mut finder)?;
                let settings = self.config.settings_for(&rendered)?;
                *self.settings.lock().unwrap_or_else(PoisonError::into_inner) = settings.into();
                Ok(rendered)
            });
            let state = published.and_then(|()| {
                let settings = self.settings();
                let engine = self.engine(&settings, Deadline::of(Verb::Status, &settings));
                FallbackConfig::resolve(&engine.catalog(), self.search_paths())?.save(engine.store())?;
                Ok(engine.readiness()?)
            });
            self.metrics.ready.set(state.is_ok().into());
            self.health.set(state.map_err(|error| error.to_string()));
            std::thread::sleep(writer.pause());
        }
    }
}
