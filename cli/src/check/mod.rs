//! `check`: tests a network from a short-lived pod on each node, and names the likely cause of each failure.

mod diagnosis;
mod network;
mod placement;
mod plan;
mod pods;
mod report;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_cluster::NetworkAttachmentDefinition;
use clap::Args;
use futures::future::select_all;
use ipnet::IpNet;
use kube::{Api, ResourceExt};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::network::Network;
use self::pods::Pods;
use self::report::CheckReport;
use crate::error::{Error, Result};
use crate::networks::Definition;
use crate::options::{duration, object_name};
use crate::output::{counted, progress};
use crate::session::Session;

const RESOURCE_NAME: &str = "k8s.v1.cni.cncf.io/resourceName";
const MIN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// With its peers, a probe's targets must stay within what it accepts.
const MAX_GATEWAYS: usize = 16;

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// The NetworkAttachmentDefinition, as NAME or NAMESPACE/NAME; the probes run in the namespace of -n
    #[arg(value_name = "NETWORK", value_parser = network_name)]
    network: (Option<String>, String),
    /// A node to check; may be repeated. By default, every ready node that has no taint
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',', value_parser = object_name)]
    nodes: Vec<String>,
    /// Check the nodes that have these labels
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "nodes")]
    selector: Option<String>,
    /// One more host on the network to test as a gateway; may be repeated
    #[arg(long = "gateway", value_name = "ADDRESS", value_delimiter = ',')]
    gateways: Vec<IpAddr>,
    /// A free address for a probe, where pods choose their own; one of each family for each node, in order
    #[arg(long = "address", value_name = "CIDR", value_delimiter = ',')]
    addresses: Vec<IpNet>,
    /// Braid's Multus image; by default the one that each node runs
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,
    /// How long the check may take; the pods get half of it to start
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = timeout)]
    timeout: Duration,
    /// Go on although the probes may exhaust the range, or take an address or a device that is in use
    #[arg(long)]
    force: bool,
}

fn network_name(text: &str) -> Result<(Option<String>, String), &'static str> {
    // `kubectl get -o name` puts the kind first.
    let text = text.strip_prefix("networkattachmentdefinition.k8s.cni.cncf.io/").unwrap_or(text);
    match text.split_once('/') {
        Some((namespace, name)) => Ok((Some(object_name(namespace)?), object_name(name)?)),
        None => Ok((None, object_name(text)?)),
    }
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|time| (MIN_TIMEOUT..=MAX_TIMEOUT).contains(time)).ok_or("expected 10s to 1h")
}

pub(crate) async fn run(session: &Session, flags: &Flags) -> Result<CheckReport> {
    let namespace =
        session.namespace().ok_or_else(|| Error::Usage("the probes run in one namespace; use -n, not -A".into()))?;
    if flags.gateways.len() > MAX_GATEWAYS {
        return Err(Error::Usage(format!("--gateway takes up to {MAX_GATEWAYS} addresses")));
    }
    let (definition, resource) =
        find(session, flags.network.0.as_deref().unwrap_or(namespace), &flags.network.1).await?;
    let (network, name) = (Network::of(&definition), definition.qualified_name());
    if definition.whereabouts.iter().any(|each| each.by_ordinal) {
        return Err(Error::Usage(format!(
            "network {name} has by_ordinal, so only a StatefulSet's replicas get addresses; check a copy without that \
             key, whose range has none of the replicas' addresses"
        )));
    }
    let takes_addresses =
        definition.plugins().iter().any(|plugin| plugin.capabilities.iter().any(|each| each == "ips"));
    if !flags.addresses.is_empty() && !takes_addresses {
        return Err(Error::Usage(format!(
            r#"network {name} ignores --address, for want of "capabilities": {{"ips": true}}"#
        )));
    }
    if let Some(hazard) = network.hazard(&definition, &flags.addresses).filter(|_| !flags.force) {
        return Err(Error::Usage(format!(
            "checking network {name} could disturb running pods: {hazard}. --force goes on anyway"
        )));
    }
    let placements = placement::choose(session, namespace, &definition, flags).await?;
    if !flags.force {
        placement::check_unused(session, namespace, &flags.addresses).await?;
        placement::check_room(session, namespace, &definition, &placements).await?;
    }

    let (pods, mut interrupts) = (Pods::new(session, namespace), Interrupts::catch()?);
    progress(format_args!("Starting {} in namespace {namespace}...", counted(placements.len(), "probe")));
    let check = async {
        let started = Instant::now();
        let mut probes = pods.create(&definition, resource.as_deref(), &placements, flags.timeout).await?;
        pods.wait_for_interfaces(&mut probes, started + flags.timeout / 2).await?;
        let mut tests = plan::plan(&network, &probes, &flags.gateways);
        pods.measure(&mut probes, &tests, started + flags.timeout).await?;
        plan::judge(&mut tests, &probes);
        let findings = diagnosis::diagnose(&network, &probes, &tests);
        Ok(CheckReport::new(name, &network, &probes, tests, findings))
    };
    let outcome = tokio::select! {
        outcome = check => outcome,
        interrupted = interrupts.next() => {
            progress("Removing the probes. Interrupt again to leave that to the cluster.");
            Err(interrupted)
        }
    };
    tokio::select! {
        () = pods.remove() => outcome,
        interrupted = interrupts.next() => Err(interrupted),
    }
}

/// The network, and the device that its pods must request.
async fn find(session: &Session, namespace: &str, name: &str) -> Result<(Definition, Option<String>)> {
    let api = Api::<NetworkAttachmentDefinition>::namespaced(session.client.clone(), namespace);
    let found = session.request(format!("read network {namespace}/{name}"), api.get_opt(name)).await?;
    let object =
        found.ok_or_else(|| Error::Usage(format!("there is no network {name} in namespace {namespace}; try -n")))?;
    let resource = object.annotations().get(RESOURCE_NAME).filter(|name| !name.is_empty()).cloned();
    let config = object.spec.config;
    match braid_multus::parse_definition(name, &config) {
        Err(error) if !config.trim().is_empty() => {
            Err(Error::Usage(format!("network {namespace}/{name} cannot be used: {error}")))
        }
        _ => Ok((Definition::new(namespace.to_owned(), name.to_owned(), config), resource)),
    }
}

/// Ctrl-C, a closed terminal and `kill`.
struct Interrupts(Vec<(SignalKind, Signal)>);

impl Interrupts {
    fn catch() -> Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        kinds.into_iter().map(|kind| Ok((kind, signal(kind).map_err(Error::Start)?))).collect::<Result<_>>().map(Self)
    }

    async fn next(&mut self) -> Error {
        let (_, index, _) = select_all(self.0.iter_mut().map(|(_, signal)| Box::pin(signal.recv()))).await;
        Error::Interrupted(self.0[index].0.as_raw_value())
    }
}
