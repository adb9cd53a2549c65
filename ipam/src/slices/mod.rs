//! `node-slice-controller`: keeps a NodeSlicePool for each network that has `node_slice_size`.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use braid_cluster::{
    Credentials, IpPool, NetworkAttachmentDefinition, NodeSlicePool, Reservation, SliceSpec, for_each,
};
use braid_service::log;
use clap::Parser;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ListParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use kube::{Api, Resource, ResourceExt};
use tokio::sync::Notify;

use crate::install::Layout;
use crate::marks::{self, Marks};
use crate::names::{PoolId, pool_subnet};
use crate::store::{DEFINITIONS_PER_PAGE, follow};
use crate::{ConfigExcerpt, Error, Fatal, Network, Store};

/// No event tells when a vanished node's slice has become empty.
const PERIOD: Duration = Duration::from_secs(60);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

/// Gives each node a slice of every network that has node_slice_size. WHEREABOUTS_NAMESPACE says where to record them.
#[derive(Parser)]
#[command(name = "node-slice-controller")]
struct Options {
    /// The kubeconfig to use in place of the service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    log: log::Flags,
    /// Upstream's flags that have no effect here.
    #[arg(long, hide = true, aliases = IGNORED_WITH_VALUE)]
    master: Option<String>,
    #[arg(long, hide = true, aliases = IGNORED_SWITCHES)]
    logtostderr: bool,
}

const IGNORED_WITH_VALUE: [&str; 7] =
    ["v", "vmodule", "stderrthreshold", "log_dir", "log_file", "log_file_max_size", "log_backtrace_at"];
const IGNORED_SWITCHES: [&str; 5] =
    ["alsologtostderr", "add_dir_header", "one_output", "skip_headers", "skip_log_headers"];

/// The networks that share a NodeSlicePool, oldest definition first.
type Sharers = Vec<(NetworkAttachmentDefinition, Network)>;

pub(crate) fn main() -> Result<(), Fatal> {
    let flags: Options = braid_service::flags::parse();
    log::init(&(&flags.log).into());
    log::announce("node-slice-controller");
    let namespace = std::env::var("WHEREABOUTS_NAMESPACE").ok().filter(|name| !name.is_empty());
    let namespace = namespace.ok_or("WHEREABOUTS_NAMESPACE is not set; give it the namespace of the pools")?;
    let flat_file = Layout::from_env()?.flat_file();
    crate::runtime()?.block_on(async {
        let terminated = braid_service::termination()?;
        let client = braid_cluster::connect(Credentials::from_flag(flags.kubeconfig)).await?;
        let controller = Controller { store: Store::new(client, &namespace), flat_file };
        tokio::select! {
            () = controller.run() => Ok(()),
            () = terminated => Ok(()),
        }
    })
}

struct Controller {
    store: Store,
    flat_file: PathBuf,
}

impl Controller {
    async fn run(&self) {
        let (changed, client) = (Notify::new(), self.store.client());
        let mut known = BTreeSet::new();
        // Nodes change all the time, and only their coming and going matters.
        let nodes = follow(Api::<PartialObjectMeta<Node>>::all(client.clone()), |event| {
            let matters = match event {
                Event::Apply(node) | Event::InitApply(node) => known.insert(node.name_any()),
                Event::Delete(node) => known.remove(&node.name_any()),
                Event::Init | Event::InitDone => true,
            };
            if matters {
                changed.notify_one();
            }
        });
        let definitions =
            follow(Api::<PartialObjectMeta<NetworkAttachmentDefinition>>::all(client), |_| changed.notify_one());
        let passes = async {
            loop {
                let failed = self.pass().await.inspect_err(|error| tracing::error!("{error}")).is_err();
                let _ = tokio::time::timeout(if failed { AFTER_FAILURE } else { PERIOD }, changed.notified()).await;
            }
        };
        tokio::join!(nodes, definitions, passes);
    }

    /// Works from fresh listings, so that a watch that lags cannot take a slice from a node.
    async fn pass(&self) -> Result<(), Error> {
        let (client, mut sliced) = (self.store.client(), BTreeMap::<String, Sharers>::new());
        let pages = ListParams::default().limit(DEFINITIONS_PER_PAGE);
        for_each(&Api::<NetworkAttachmentDefinition>::all(client.clone()), pages, |mut nad| {
            let (name, config) = (nad.name_any(), std::mem::take(&mut nad.spec.config));
            (nad.metadata.annotations, nad.metadata.managed_fields) = (None, None);
            let excerpt = ConfigExcerpt::of(&config, format_args!("{}/{name}", nad.namespace().unwrap_or_default()));
            let networks = excerpt.iter().flat_map(|excerpt| {
                excerpt.networks(&name, crate::flat_file::read(&self.flat_file).ok().flatten().as_ref())
            });
            for network in networks.filter(|network| network.slice_length.is_some()) {
                sliced.entry(network.slice_pool_name().to_owned()).or_default().push((nad.clone(), network));
            }
        })
        .await?;
        if sliced.is_empty() {
            return Ok(());
        }
        let mut nodes = BTreeSet::new();
        for_each(&Api::<PartialObjectMeta<Node>>::all(client), ListParams::default(), |node| {
            nodes.extend([node.name_any()])
        })
        .await?;
        let mut outcome = Ok(());
        for (name, mut sharers) in sliced {
            sharers.sort_by_key(|(nad, _)| nad.creation_timestamp());
            outcome = outcome.and(self.reconcile(&name, sharers, &nodes).await);
        }
        outcome
    }

    async fn reconcile(&self, name: &str, mut sharers: Sharers, nodes: &BTreeSet<String>) -> Result<(), Error> {
        let cut = |network: &Network| Some((network.ranges.first()?.subnet(), network.slice_length?));
        let Some((first, (subnet, length))) =
            sharers.first().and_then(|(_, network)| Some((network.clone(), cut(network)?)))
        else {
            return Ok(());
        };
        for (nad, _) in sharers.extract_if(.., |(_, network)| cut(network) != Some((subnet, length))) {
            let nad = format!("{}/{}", nad.namespace().unwrap_or_default(), nad.name_any());
            tracing::error!(
                "{nad} is ignored: NodeSlicePool {name} already cuts {subnet} into /{length}; give it another network_name"
            );
        }
        let api = Api::<NodeSlicePool>::namespaced(self.store.client(), self.store.namespace());
        let stored = self.store.send(format!("read NodeSlicePool {name}"), api.get_opt(name)).await?;
        let mut pool = stored.clone().unwrap_or_default();
        let ranges: Vec<_> = sharers.iter().flat_map(|(_, network)| network.ranges.clone()).collect();

        // Looking for addresses is costly, and can only matter if something is about to change.
        let mut plan = plan::plan(&ranges, length, &pool.status.allocations, nodes, &[]);
        if plan.allocations != pool.status.allocations {
            let occupied = self.occupied(&first, subnet, &pool, nodes).await?;
            plan = plan::plan(&ranges, length, &pool.status.allocations, nodes, &occupied);
        }
        if let Some(node) = plan.unserved.first() {
            let count = plan.unserved.len();
            tracing::error!(
                "{subnet} has no /{length} left for {count} nodes, such as {node}; widen the range of {name}"
            );
        }
        pool.metadata.name = Some(name.to_owned());
        pool.metadata.owner_references = self.owners(&sharers);
        pool.spec = SliceSpec { range: subnet.to_string(), slice_size: format!("/{length}") };
        pool.status.allocations = plan.allocations;
        let (action, options) = (format!("write NodeSlicePool {name}"), PostParams::default());
        match stored {
            Some(stored) if stored == pool => return Ok(()),
            Some(_) => self.store.send(action, api.replace(name, &options, &pool)).await?,
            None => self.store.send(action, api.create(&options, &pool)).await?,
        };
        tracing::info!("wrote NodeSlicePool {name}");
        Ok(())
    }

    /// Kubernetes deletes an object whose owners are all gone, and takes an owner in another namespace to be gone.
    fn owners(&self, sharers: &Sharers) -> Option<Vec<OwnerReference>> {
        let own = |(position, (nad, _)): (usize, &(NetworkAttachmentDefinition, _))| {
            let reference =
                nad.owner_ref(&()).filter(|_| nad.namespace().as_deref() == Some(self.store.namespace()))?;
            Some(OwnerReference { controller: (position == 0).then_some(true), ..reference })
        };
        sharers.iter().enumerate().map(own).collect()
    }

    /// The slices within `subnet` that hold addresses, with their nodes.
    async fn occupied(
        &self,
        network: &Network,
        subnet: IpNet,
        slices: &NodeSlicePool,
        nodes: &BTreeSet<String>,
    ) -> Result<Vec<(String, IpNet)>, Error> {
        let (client, namespace, network_name) = (self.store.client(), self.store.namespace(), &network.network_name);
        let former = slices.status.allocations.iter().map(|slice| &slice.node_name).filter(|node| !node.is_empty());
        let prefix = |node: &String| {
            PoolId { network_name: network_name.clone(), slice_of: Some(node.clone()), subnet }.prefix()
        };
        let prefixes: BTreeMap<_, _> = nodes.iter().chain(former).map(|node| (node, prefix(node))).collect();
        let mut occupied = BTreeSet::new();
        for_each(&Api::<IpPool>::namespaced(client.clone(), namespace), ListParams::default().limit(20), |pool| {
            let name = pool.name_any();
            let readings =
                prefixes.iter().filter_map(|(node, prefix)| Some(((*node).clone(), pool_subnet(&name, prefix)?)));
            occupied.extend(readings.filter(|_| !pool.spec.allocations.is_empty()));
        })
        .await?;
        let unlisted = ListParams::default().labels(&format!("{}=per-address", marks::STORAGE));
        for_each(&Api::<PartialObjectMeta<Reservation>>::namespaced(client, namespace), unlisted, |reservation| {
            let pool = Marks::of(&reservation.metadata)
                .map(|marks| marks.pool)
                .filter(|pool| pool.network_name == *network_name);
            occupied.extend(pool.and_then(|pool| Some((pool.slice_of?, pool.subnet))));
        })
        .await?;
        Ok(occupied.into_iter().filter(|(_, slice)| subnet.contains(slice)).collect())
    }
}
