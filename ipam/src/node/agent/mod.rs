//! `ip-control-loop`, the node's agent: it serves the plugin from a warm connection and the controller's hints,
//! sweeps the node, and keeps the plugin's kubeconfig fresh.

mod serve;
mod usage;
pub(crate) mod wire;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{Credentials, HostKubeconfig};
use braid_host::root::{self, HostRoot};
use braid_service::{log, metrics, monitor, socket};
use clap::Parser;

use self::serve::Server;
pub use self::usage::PoolUsage;
use super::install::Layout;
use super::{Backend, Fatal, Node};

const TOKEN_POLL: Duration = Duration::from_secs(1);
/// A call that is cut short is finished by its plugin, so there is no need to wait long.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// Serves the whereabouts plugin on this node, and frees the addresses of sandboxes that are gone.
#[derive(Parser)]
#[command(name = "ip-control-loop")]
struct Options {
    /// This node's name in Kubernetes
    #[arg(long, env = "NODENAME", value_name = "NAME")]
    node_name: Option<String>,
    /// The kubeconfig to use in place of the service account; it then gives the namespace too
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the host's /var/lib/cni, /run/netns and /proc/sys/kernel/random/boot_id are mounted
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// Where to serve /healthz, /readyz and /metrics; empty for nowhere
    #[arg(long, value_name = "[HOST]:PORT", default_value = ":9632")]
    metrics_address: String,
    #[command(flatten)]
    log: log::Flags,
}

/// Runs `ip-control-loop` with the process's arguments.
pub fn main() -> Result<(), Fatal> {
    let flags: Options = braid_service::flags::parse();
    log::init(&(&flags.log).into());
    log::announce("ip-control-loop");
    let runtime = super::runtime()?;
    let outcome = runtime.block_on(run(flags));
    // A thread that waits for a sandbox's lock must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn run(flags: Options) -> Result<(), Fatal> {
    let terminated = braid_service::termination()?;
    let name = flags.node_name.filter(|name| !name.is_empty()).ok_or("NODENAME is not set; give it the node's name")?;
    let (layout, credentials) = (Layout::from_env()?, Credentials::from_flag(flags.kubeconfig));
    let client = braid_cluster::connect(credentials.clone()).await?;
    let (backend, upkeep) = match &credentials {
        Credentials::Kubeconfig(path) => {
            (Backend::of(path).ok_or("the kubeconfig has no usable current context")?, None)
        }
        Credentials::InCluster => (layout.backend(), Some(layout.kubeconfig())),
    };
    let host = HostRoot::at(flags.host_root);
    root::hide_in_messages(&[host.prefix()]);
    let node = Arc::new(Node::new(client, backend, name, host, true));

    let mut registry = metrics::registry("ip-control-loop");
    let server = Server::new(Arc::clone(&node), &mut registry);
    node.sweep.register(registry.sub_registry_with_prefix("braid_whereabouts"));
    let measured = Arc::clone(&node);
    registry.register_collector(Box::new(PoolUsage(move || measured.pools.usage(measured.controller.is_alive()))));
    let listener = socket::bind(&node.records.agent_socket()).await?;
    if !flags.metrics_address.is_empty() {
        tokio::spawn(monitor::serve(monitor::listen(&flags.metrics_address).await?, registry, || Ok(())));
    }

    let serve = async {
        // The first call should not wait for the controller's Lease.
        node.controller.status().await?;
        tracing::info!(node = node.name, namespace = node.backend.namespace, "serving the plugin");
        server.accept_for_ever(listener).await;
        Ok::<(), Fatal>(())
    };
    let background = async {
        tokio::join!(
            node.sweep_for_ever(),
            node.report_late_answers(),
            node.store.watch_pools_on_demand(),
            keep_fresh(upkeep)
        )
    };
    tokio::select! {
        failed = serve => failed?,
        _ = background => {}
        () = terminated => tracing::info!("stopping; the plugin goes on alone"),
    }
    let _ = tokio::time::timeout(DRAIN_TIME, server.drain()).await; // see DRAIN_TIME
    Ok(())
}

/// Copies the pod's token to the host whenever the kubelet rotates it.
async fn keep_fresh(kubeconfig: Option<HostKubeconfig>) {
    let Some(kubeconfig) = kubeconfig else { return };
    let mut failing = false;
    loop {
        let refreshed = kubeconfig.refresh();
        match &refreshed {
            Ok(true) => tracing::info!("wrote {}", root::display(&kubeconfig.path)),
            Err(error) if !failing => tracing::error!("{error}; the plugin's own credentials will grow stale"),
            _ => {}
        }
        failing = refreshed.is_err();
        tokio::time::sleep(TOKEN_POLL).await;
    }
}
