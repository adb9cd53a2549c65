//! `braid-controller`: the one watcher of reservations, and the home of Services and admission.
//!
//! It observes, and decides nothing about who has an address. Nodes are quicker for what it publishes, and just as safe
//! without it.
//!
//! | Loop | Job |
//! |---|---|
//! | `election` | Keeps the controller's Lease, with the promise to mirror |
//! | `watches` | Keeps the `State` current, and looks out for `upstream` |
//! | `hints` | Publishes where each pool's free addresses are |
//! | `mirror` | Copies reservations to the IPPools |
//! | `slices`(crate::slices) | Runs while any network has `node_slice_size` |
//! | `services` | Writes the EndpointSlices of Services on extra networks |
//! | `admission` | Serves the webhook. It and the watch of `networks` run on every replica |

mod admission;
mod election;
mod hints;
mod key;
mod metrics;
mod mirror;
mod networks;
mod reservations;
mod services;
mod state;
mod upstream;
mod watches;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use braid_cluster::Credentials;
use braid_ipam::Store;
use braid_ipam::node::{Fatal, runtime};
use braid_service::{log, monitor};
use clap::Parser;
use tokio::sync::Notify;

use self::election::Election;
use self::networks::Networks;
use self::state::State;

/// How long nodes get to see that the promise is withdrawn, and to finish the calls that counted on it.
const LAST_CALLS: Duration = Duration::from_secs(1);
/// Inside the 30 seconds that the kubelet allows by default.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);

/// Publishes where free addresses lie, mirrors reservations to the IPPools, and serves Services and admission.
/// WHEREABOUTS_NAMESPACE is the namespace of the pools, its Lease and its webhook's Service.
#[derive(Parser)]
#[command(name = "braid-controller")]
struct Options {
    /// The kubeconfig to use in place of the service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to serve /healthz, /readyz and /metrics; empty for nowhere
    #[arg(long, value_name = "[HOST]:PORT", default_value = ":9634")]
    metrics_address: String,
    /// Some nodes run upstream's Whereabouts, so every node must go on writing the IPPools itself
    #[arg(long)]
    upstream_nodes: bool,
    /// Assign node slices. Turn it off where node-slice-controller runs
    #[arg(long, value_name = "BOOL", default_value = "true", num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set)]
    node_slices: bool,
    /// Publish hints, mirror the IPPools and assign slices. Turn it off where Whereabouts is not installed
    #[arg(long, value_name = "BOOL", default_value = "true", num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set)]
    whereabouts: bool,
    #[command(flatten)]
    services: services::Flags,
    #[command(flatten)]
    admission: admission::Flags,
    #[command(flatten)]
    log: log::Flags,
}

struct Controller {
    store: Store,
    upstream_nodes: bool,
    /// Empty unless this replica leads.
    state: Mutex<State>,
    hints_due: Notify,
    mirror_due: Notify,
    /// The promise may have to be made or withdrawn.
    status_changed: Notify,
    networks: Networks,
    metrics: metrics::Counters,
}

/// Runs `braid-controller` with the process's arguments.
pub fn main() -> Result<(), Fatal> {
    let options: Options = braid_service::flags::parse();
    log::init(&(&options.log).into());
    log::announce("braid-controller");
    runtime()?.block_on(run(options, crate::required_namespace()?))
}

async fn run(options: Options, namespace: String) -> Result<(), Fatal> {
    let terminated = braid_service::termination()?;
    let store =
        Store::new(braid_cluster::connect(Credentials::from_flag(options.kubeconfig.clone())).await?, &namespace);
    let (state, hints_due, mirror_due, status_changed, networks, metrics) = Default::default();
    let upstream_nodes = options.upstream_nodes;
    let controller =
        Arc::new(Controller { store, upstream_nodes, state, hints_due, mirror_due, status_changed, networks, metrics });
    if !options.metrics_address.is_empty() {
        let listener = monitor::listen(&options.metrics_address).await?;
        tokio::spawn(monitor::serve(listener, metrics::registry(&controller), || Ok(())));
    }
    let on_every_replica = async {
        let networks = controller.networks.watch(controller.store.api.client.clone());
        tokio::join!(networks, admission::run(&controller, &options.admission, &namespace))
    };
    tokio::select! {
        () = lead_when_elected(&controller, &options, terminated) => {}
        _ = on_every_replica => {}
    }
    Ok(())
}

/// Ends once it has handed over after `terminated`.
async fn lead_when_elected(controller: &Controller, options: &Options, terminated: impl Future<Output = ()>) {
    let (election, mut terminated) = (Election::new(controller), std::pin::pin!(terminated));
    loop {
        tokio::select! {
            () = election.win() => {}
            () = &mut terminated => return,
        }
        let slices = async {
            if options.node_slices {
                controller.assign_slices_when_needed().await;
            }
        };
        let term = async {
            tokio::select! {
                () = election.keep() => return false,
                _ = async { tokio::join!(controller.keep_mirror(), slices) }, if options.whereabouts => {}
                () = &mut terminated => {}
            }
            let stop = async {
                if options.whereabouts {
                    election.withdraw_promise().await;
                    tokio::time::sleep(LAST_CALLS).await;
                    controller.flush_mirror().await;
                }
                election.resign().await;
            };
            if tokio::time::timeout(FLUSH_TIMEOUT, stop).await.is_err() {
                tracing::error!("the IPPools could not be flushed in {FLUSH_TIMEOUT:?}; the nodes will write them");
            }
            true
        };
        tokio::select! {
            biased;
            is_terminated = term => if is_terminated { return },
            _ = async { tokio::join!(controller.watch(), controller.keep_hints()) }, if options.whereabouts => {}
            () = services::run(controller, &options.services), if options.services.services => {}
        }
        *controller.state() = State::default();
    }
}

impl Controller {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn assign_slices_when_needed(&self) {
        while !self.state().definitions.iter().any(|each| each.network.slice_length.is_some()) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        crate::slices::assign_for_ever(&self.store).await;
    }

    fn note_failure(&self, error: &dyn std::fmt::Display) {
        tracing::error!("{error}");
        self.metrics.failures.inc();
    }
}
