//! The `whereabouts` plugin. It hands ADD and DEL to the node's agent if one answers, and otherwise does them itself.

use std::path::Path;
use std::time::{Duration, Instant};

use braid_cluster::Credentials;
use braid_cni::{Args, Call, CniResult, Code, Error, Failures, Plugin, Result, Version};
use braid_host::root::HostRoot;
use braid_host::sandbox::SandboxIdentity;
use braid_netconf::whereabouts::{KNOWN_ARGS, Keys, Request};
use tokio_util::sync::CancellationToken;

use super::agent::wire::{self, Add, CALL_TIMEOUT, Del, Operation};
use super::record::{Record, Records};
use super::release::Deleted;
use super::{Backend, Node, flat_file, ipam_claim};
use crate::protocol::Holder;
use crate::{Network, progress};

pub(crate) struct Whereabouts;

impl Plugin for Whereabouts {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let mut findings = Vec::new();
        let keys = flat_file::fill_in(Keys::of(&call.config, &mut findings)?, Path::to_owned)?;
        let args = call.args(KNOWN_ARGS)?;
        let _span = start_log(call, &keys, &args);
        let network = keys.network(&call.network);
        findings.extend(network.iter().flat_map(|network| keys.warnings(network)));
        findings.iter().for_each(|finding| tracing::warn!("{finding}"));
        let added = network.and_then(|network| add(call, &keys, &args, network));
        added.inspect_err(|error| tracing::error!("ADD failed: {error}"))
    }

    fn del(&self, call: &Call) -> Result<()> {
        let args = Args::parse_lenient(&call.raw_args);
        let keys = Keys::of(&call.config, &mut Vec::new()).map(|keys| flat_file::fill_in(keys, Path::to_owned));
        let usable = keys.clone().and_then(|keys| keys).unwrap_or_default();
        let _span = start_log(call, &usable, &args);
        let record = match Records::on(&HostRoot::default()).find(&holder(call, &args), &call.network) {
            Ok(Some(record)) => record,
            Ok(None) | Err(crate::Error::Record(_)) => {
                // An ADD with a config that is wrong in itself cannot have allocated, here or upstream.
                let Ok(keys) = keys else { return Ok(()) };
                let keys = keys?;
                let network = keys.network(&call.network).ok().filter(|network| !network.ranges.is_empty());
                let Some(network) = network.filter(|_| Path::new(&keys.kubernetes.kubeconfig).exists()) else {
                    return Ok(());
                };
                describe(call, &args, network, backend(&keys)?)
            }
            Err(error) => return Err(error.into()),
        };
        del(&usable, record).inspect_err(|error| tracing::error!("DEL failed: {error}"))
    }

    fn check(&self, call: &Call) -> Result<()> {
        let (keys, network) = configured(call)?;
        if network.ranges.is_empty() {
            return Ok(());
        }
        let record = describe(call, &call.args(KNOWN_ARGS)?, network.clone(), backend(&keys)?);
        let (backend, stored) =
            (record.backend.clone(), Records::on(&HostRoot::default()).find(&record.holder, &call.network));
        let mut held = alone(&keys, &backend, deadline(), async |node| node.recorded(record).await)?;
        if let Some(previous) = call.prev_result()? {
            held.retain(|address| previous.ips.iter().any(|ip| ip.address.addr() == *address));
        }
        // Each address counts for one range, and the narrowest range has the first choice.
        let mut ranges = network.ranges;
        if let Ok(Some(stored)) = stored {
            let mut is_drawn_from = stored.draws_from(&ranges).into_iter();
            ranges.retain(|_| is_drawn_from.next() == Some(true));
        }
        ranges.sort_by_key(|range| std::cmp::Reverse(range.subnet().prefix_len()));
        for range in ranges {
            let Some(position) = held.iter().position(|address| range.subnet().contains(address)) else {
                let message = format!("the address of {} in range {range} is not recorded as its own", call.ifname);
                return Err(Error::other(format!("{message}; see `kubectl braid doctor`")));
            };
            held.remove(position);
        }
        Ok(())
    }

    fn gc(&self, call: &Call) -> Result<()> {
        let ((keys, network), valid) = (configured(call)?, call.valid_attachments()?);
        let _span = start_log(call, &keys, &Args::default());
        // Networks in different namespaces can have the same name, and each has a GC of its own.
        let pools = network.pools("");
        let stale = Records::on(&HostRoot::default()).all()?.into_iter().flatten().filter(|record| {
            record.network.name == network.name
                && record.network.pools("").iter().any(|pool| pools.contains(pool))
                && !valid
                    .iter()
                    .any(|kept| kept.container_id == record.holder.id && kept.ifname == record.holder.ifname)
        });
        let mut failures = Failures::default();
        for record in stale {
            failures.note(del(&keys, record));
        }
        failures.finish()
    }

    /// A failure here makes the node NotReady, and every node asks every few seconds. So it reports only what is wrong on
    /// this node's disk. A full range, a missing slice or an absent API server fails the pod that meets it.
    fn status(&self, call: &Call) -> Result<()> {
        let (keys, network) = configured(call)?;
        if network.ranges.is_empty() {
            return Ok(());
        }
        backend(&keys).map(drop).map_err(|error| Error { code: Code::NOT_AVAILABLE, ..error })
    }
}

fn add(call: &Call, keys: &Keys, args: &Args, network: Network) -> Result<CniResult> {
    let request = Request::new(keys, &network, &call.config, args)?;
    if call.version < Version::V0_3_0 {
        request.check_fits_legacy_result()?;
    }
    if network.ranges.is_empty() {
        return Ok(request.result(&[]));
    }
    if args.get("K8S_POD_NAME").is_none() {
        return Err(Error::new(
            Code::INVALID_ENVIRONMENT,
            "K8S_POD_NAME is missing from CNI_ARGS; addresses are held by pods",
        ));
    }
    let empty_range = keys.empty_range(&network);
    let mut record = describe(call, args, network, backend(keys)?);
    record.ipam_claim = ipam_claim::named(call, keys, args, &record)?;
    record.sandbox = SandboxIdentity::capture(&HostRoot::default(), Path::new(&call.netns))
        .inspect_err(|error| tracing::warn!("{error}; only DEL or the reconciler can free this sandbox's addresses"))
        .ok();
    let (backend, wanted, deadline) = (record.backend.clone(), &request.wanted, deadline());
    let operation = |timeout| Operation::Add(Add { record: record.clone(), wanted: wanted.clone(), timeout });
    let addresses = wire::ask(&record, deadline, operation).unwrap_or_else(|| {
        alone(keys, &backend, deadline, async |node| {
            release_queued(node, deadline).await;
            node.add(record, wanted, &CancellationToken::new()).await
        })
    });
    // A pod may still keep or inherit an address of a range that issues none, so this is not checked beforehand.
    let addresses = addresses.map_err(|error| empty_range.filter(|_| error.code == Code::OTHER).unwrap_or(error))?;
    tracing::info!("allocated {addresses:?}");
    Ok(request.result(&addresses))
}

fn del(keys: &Keys, record: Record) -> Result<()> {
    let (backend, deadline) = (record.backend.clone(), deadline());
    let operation = |timeout| Operation::Del(Del { record: record.clone(), timeout });
    let deleted = wire::ask(&record, deadline, operation).unwrap_or_else(|| {
        block_on(deadline, async {
            let node = match connect(keys, &backend).await {
                Ok(node) => node,
                Err(error) => return queue(record).await.map(|()| Deleted::Queued(error.msg)),
            };
            let deleted = node.del(record).await?;
            if matches!(deleted, Deleted::Released(_)) {
                release_queued(&node, deadline).await;
            }
            Ok(deleted)
        })
    })?;
    match deleted {
        Deleted::Released(addresses) => tracing::info!("released {addresses:?}"),
        Deleted::Queued(reason) => tracing::warn!("{reason}; the release is queued on this node"),
    }
    Ok(())
}

/// For when the kubeconfig is unusable, as it is between an uninstall and an install.
async fn queue(mut record: Record) -> Result<()> {
    let records = Records::on(&HostRoot::default());
    let _lock = records.lock(&record.holder.id, Duration::from_secs(60)).await?;
    record = records.find(&record.holder, &record.network.name).ok().flatten().unwrap_or(record);
    Ok(records.queue(record).await?)
}

/// With no agent, nobody else would. The call's own work must not wait long for it.
async fn release_queued(node: &Node, deadline: Instant) {
    let timeout = Duration::from_secs(2).min(deadline.saturating_duration_since(Instant::now()) / 4);
    if let Ok(Err(error)) = tokio::time::timeout(timeout, node.release_queued()).await {
        tracing::debug!("{error}; releases stay queued");
    }
}

fn configured(call: &Call) -> Result<(Keys, Network)> {
    let keys = flat_file::fill_in(Keys::of(&call.config, &mut Vec::new())?, Path::to_owned)?;
    let network = keys.network(&call.network)?;
    Ok((keys, network))
}

fn holder(call: &Call, args: &Args) -> Holder {
    let [namespace, name] = ["K8S_POD_NAMESPACE", "K8S_POD_NAME"].map(|key| args.get(key).unwrap_or_default());
    Holder { id: call.container_id.clone(), podref: format!("{namespace}/{name}"), ifname: call.ifname.clone() }
}

fn describe(call: &Call, args: &Args, network: Network, backend: Backend) -> Record {
    Record::new(holder(call, args), args.get("K8S_POD_UID").unwrap_or_default().to_owned(), None, network, backend)
}

fn backend(keys: &Keys) -> Result<Backend> {
    let path = Path::new(&keys.kubernetes.kubeconfig);
    if path.as_os_str().is_empty() {
        return Err(Error::config(
            "ipam.kubernetes.kubeconfig is set neither in the network nor in a flat file; is Whereabouts installed on this node?",
        ));
    }
    Backend::of(path).ok_or_else(|| {
        let fault = if path.exists() { "has no usable current context" } else { "does not exist" };
        Error::config(format!("kubeconfig {} {fault}; restart this node's Whereabouts pod to write it", path.display()))
    })
}

/// Does the work in this process.
pub(super) fn alone<T>(
    keys: &Keys,
    backend: &Backend,
    deadline: Instant,
    work: impl AsyncFnOnce(&Node) -> Result<T, crate::Error>,
) -> Result<T> {
    block_on(deadline, async { Ok(work(&connect(keys, backend).await?).await?) })
}

async fn connect(keys: &Keys, backend: &Backend) -> Result<Node> {
    let client =
        braid_cluster::connect(Credentials::Kubeconfig(backend.kubeconfig.clone())).await.map_err(Error::config)?;
    Ok(Node::new(client, backend.clone(), flat_file::node_name(keys)?, HostRoot::default(), false))
}

pub(super) fn deadline() -> Instant {
    Instant::now() + braid_cni::deadline::limit(CALL_TIMEOUT)
}

/// Work that is cut short is left as a kill would leave it, for DEL or the sweep to finish.
fn block_on<T>(deadline: Instant, work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime =
        super::runtime().map_err(|error| Error::new(Code::IO, format!("cannot start the I/O runtime: {error}")))?;
    let outcome = runtime.block_on(progress::until(deadline, work));
    // A thread that still waits for a lock must not hold up the answer.
    runtime.shutdown_background();
    outcome?
}

fn start_log(call: &Call, keys: &Keys, args: &Args) -> tracing::span::EnteredSpan {
    let file = Some(keys.log_file.as_str()).filter(|path| !path.is_empty()).map(Into::into);
    braid_service::log::init(&braid_service::log::Options {
        level: keys.log_level.clone(),
        file,
        ..Default::default()
    });
    wire::span(&holder(call, args), &call.network).entered()
}
