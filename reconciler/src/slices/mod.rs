//! Keeps a NodeSlicePool for each network that has `node_slice_size`, in `braid-controller` or as `node-slice-controller`.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use braid_cluster::{
    Change, Credentials, IpPool, NetworkAttachmentDefinition, NetworkSpec, Node, NodeSlicePool, Object, PoolSpec,
    Query, SliceSpec,
};
use braid_ipam::node::{Fatal, flat_file, runtime};
use braid_ipam::store::ownership::{NODE, Ownership};
use braid_ipam::verdicts::Definition;
use braid_ipam::{Error, Store};
use braid_netconf::whereabouts::Network;
use braid_netconf::whereabouts::names::{PoolId, pool_subnet};
use braid_service::log;
use clap::Parser;
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::PostParams;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use tokio::sync::Notify;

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
type Sharers = Vec<(braid_cluster::Meta, Network)>;

/// Runs `node-slice-controller` with the process's arguments.
pub fn main() -> Result<(), Fatal> {
    let flags: Options = braid_service::flags::parse();
    log::init(&(&flags.log).into());
    log::announce("node-slice-controller");
    let namespace = crate::required_namespace()?;
    runtime()?.block_on(async {
        let terminated = braid_service::termination()?;
        let store = Store::new(braid_cluster::connect(Credentials::from_flag(flags.kubeconfig)).await?, &namespace);
        tokio::select! {
            () = assign_for_ever(&store) => Ok(()),
            () = terminated => Ok(()),
        }
    })
}

pub(crate) async fn assign_for_ever(store: &Store) {
    let (changed, client, mut known) = (Notify::new(), &store.api.client, BTreeSet::new());
    // Nodes change all the time, and only their coming and going matters.
    let nodes =
        braid_cluster::watch(Api::<PartialObjectMeta<Node>>::all(client.clone()), Config::default(), |change| {
            let matters = match change {
                Change::Applied(node) => known.insert(node.name_any()),
                Change::Deleted(node) => known.remove(&node.name_any()),
                Change::Reset | Change::Listed => true,
            };
            if matters {
                changed.notify_one();
            }
        });
    let definitions = Api::<PartialObjectMeta<NetworkAttachmentDefinition>>::all(client.clone());
    let definitions = braid_cluster::watch(definitions, Config::default(), |_| changed.notify_one());
    let passes = async {
        loop {
            let failed = Slices { store }.pass().await.inspect_err(|error| tracing::error!("{error}")).is_err();
            let _ = tokio::time::timeout(if failed { AFTER_FAILURE } else { PERIOD }, changed.notified()).await;
        }
    };
    tokio::join!(nodes, definitions, passes);
}

struct Slices<'a> {
    store: &'a Store,
}

impl Slices<'_> {
    /// Works from fresh listings, so that a watch that lags cannot take a slice from a node.
    async fn pass(&self) -> Result<(), Error> {
        let (api, defaults, mut sliced) = (&self.store.api, flat_file::installed(), BTreeMap::<String, Sharers>::new());
        let note = |Object { mut metadata, spec, .. }: Object<NetworkSpec>| {
            metadata.annotations.clear();
            let definitions = Definition::all_in(&metadata.namespace, &metadata.name, &spec.config, defaults.as_ref());
            for Definition { network, .. } in definitions.into_iter().filter(|each| each.network.slice_length.is_some())
            {
                sliced.entry(network.slice_pool_name().to_owned()).or_default().push((metadata.clone(), network));
            }
        };
        api.list::<NetworkAttachmentDefinition, _>(Query::default(), note).await?;
        if sliced.is_empty() {
            return Ok(());
        }
        let mut nodes = BTreeSet::new();
        api.list::<PartialObjectMeta<Node>, Node>(Query::default(), |node| nodes.extend([node.name().to_owned()]))
            .await?;
        let mut outcome = Ok(());
        for (name, mut sharers) in sliced {
            sharers.sort_by_key(|(nad, _)| nad.creation_timestamp);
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
            let nad = format!("{}/{}", nad.namespace, nad.name);
            tracing::error!(
                "{nad} is ignored: NodeSlicePool {name} already cuts {subnet} into /{length}; give it another network_name"
            );
        }
        let api = self.store.api.of::<NodeSlicePool>();
        let stored = self.store.api.send(format!("read NodeSlicePool {name}"), api.get_opt(name)).await?;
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
            Some(_) => self.store.api.send(action, api.replace(name, &options, &pool)).await?,
            None => self.store.api.send(action, api.create(&options, &pool)).await?,
        };
        tracing::info!("wrote NodeSlicePool {name}");
        Ok(())
    }

    /// Kubernetes deletes an object whose owners are all gone, and takes an owner in another namespace to be gone.
    fn owners(&self, sharers: &Sharers) -> Option<Vec<OwnerReference>> {
        let own = |(position, (nad, _)): (usize, &(braid_cluster::Meta, _))| {
            (nad.namespace == self.store.api.namespace).then(|| OwnerReference {
                api_version: NetworkAttachmentDefinition::api_version(&()).into_owned(),
                kind: NetworkAttachmentDefinition::kind(&()).into_owned(),
                name: nad.name.clone(),
                uid: nad.uid.clone(),
                controller: (position == 0).then_some(true),
                block_owner_deletion: None,
            })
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
        let (api, network_name) = (&self.store.api, &network.network_name);
        let former = slices.status.allocations.iter().map(|slice| &slice.node_name).filter(|node| !node.is_empty());
        let prefix = |node: &String| {
            PoolId { network_name: network_name.clone(), slice_of: Some(node.clone()), subnet }.prefix()
        };
        let prefixes: BTreeMap<_, _> = nodes.iter().chain(former).map(|node| (node, prefix(node))).collect();
        let mut occupied = BTreeSet::new();
        api.list::<IpPool, _>(Query::within(&api.namespace), |Object { metadata, spec, .. }: Object<PoolSpec>| {
            let readings = prefixes
                .iter()
                .filter_map(|(node, prefix)| Some(((*node).clone(), pool_subnet(&metadata.name, prefix)?)));
            occupied.extend(readings.filter(|_| !spec.allocations.is_empty()));
        })
        .await?;
        // A reservation need not have an entry, or not yet.
        let note = |reservation: Object<_>| {
            let pool = Ownership::in_annotations(&reservation.metadata.annotations).map(|owner| owner.pool);
            let pool = pool.filter(|pool| pool.network_name == *network_name);
            occupied.extend(pool.and_then(|pool| Some((pool.slice_of?, pool.subnet))));
        };
        self.store.each_reservation(Some(NODE), note).await?;
        Ok(occupied.into_iter().filter(|(_, slice)| subnet.contains(slice)).collect())
    }
}
