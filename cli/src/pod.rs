//! `pod`: each network that a pod asked for, beside what it got.

use std::net::IpAddr;

use braid_multus::{INTERFACE_BROKEN, Selection};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::failure::{Failure, SUSPECT_CONFIG};
use crate::interface_faults::{InterfaceFault, Kind, PodEvents};
use crate::networks::{self, Definitions};
use crate::output::{BAD, GOOD, PLAIN, Page, Report, Severity, WARY, age, cell, listed, plain, remark, span};
use crate::pods::{Attachment, Pod};
use crate::session::Session;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodReport {
    namespace: String,
    name: String,
    node: String,
    phase: String,
    /// Why its annotation cannot be honoured at all, or else why its interfaces are broken, or what it waits for.
    problem: Option<String>,
    networks: Vec<Row>,
    /// A lease that no server renews, and what lint found when the pod started.
    warning: Option<String>,
    last_failure: Option<Failure>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    network: String,
    state: State,
    /// `None` for a network that the node's config gives to every pod.
    asked: Option<Asked>,
    interface: String,
    addresses: Vec<IpAddr>,
    mac: String,
    plugins: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Asked {
    interface: Option<String>,
    addresses: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ipam_claim: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
enum State {
    Attached,
    Waiting,
    Missing,
    /// Its interface went with its parent link and is not repaired yet, or has lost an address.
    Broken,
    /// It has its interface, but shares its address, has a stale one, or is out of its node's reach.
    Degraded,
    /// The network leaves no trace in network-status.
    Unreported,
    Ended,
}

pub(crate) async fn run(session: &Session, name: &str) -> Result<PodReport> {
    let pod = find(session, name).await?;
    let mut events = optional(PodEvents::load(session, Some(pod.namespace()), Some(pod.name())).await);
    events.forget_ended_duplicates(session).await?;
    let mut failures = std::mem::take(&mut events.failures);
    let (expiring, broken): (Vec<_>, Vec<_>) =
        events.interface_faults(&pod).into_iter().partition(|fault| fault.kind == Kind::LeaseExpiring);
    // Events outlive their pod, and a StatefulSet's next pod has the same name.
    failures.retain(|failure| failure.pod_uid.is_empty() || pod.has_uid(&failure.pod_uid));
    // The annotation says for how long that holds.
    failures.retain(|failure| failure.reason != INTERFACE_BROKEN);
    let (mut warnings, mut failures): (Vec<_>, Vec<_>) = failures.into_iter().partition(|f| f.reason == SUSPECT_CONFIG);

    let mut namespaces: Vec<_> = pod.asked.iter().flatten().map(|asked| &asked.namespace).collect();
    namespaces.sort();
    namespaces.dedup();
    let mut definitions = Definitions::new();
    for namespace in namespaces {
        definitions.extend(optional(networks::load(session, Some(namespace)).await));
    }
    let on_host = (pod.is_host_network() && pod.asks_for_networks()).then(|| crate::lint::HOST_NETWORK.to_owned());
    let joined = |causes: Vec<String>| Some(causes.join("; ")).filter(|text| !text.is_empty());
    let causes = |faults: Vec<InterfaceFault>| faults.into_iter().map(|fault| fault.cause);
    let networks = pod.attachments().iter().map(|each| row(&pod, each, &definitions, &broken)).collect();
    // A pod that runs has shown that it needs nothing more.
    let is_waiting = pod.asks_for_networks() && !pod.has_sandbox() && !pod.has_ended();
    let unmet = if is_waiting { optional(crate::lint::of_pod(session, &pod, definitions).await) } else { Vec::new() };
    let problem = pod.asked.as_ref().err().map(ToString::to_string).or(on_host);
    Ok(PodReport {
        problem: problem.or_else(|| joined(causes(broken).chain(unmet).collect())),
        networks,
        warning: joined(causes(expiring).chain(warnings.pop().map(|warning| warning.cause)).collect()),
        last_failure: failures.pop(),
        phase: if pod.is_terminating() { "Terminating" } else { pod.status_phase() }.to_owned(),
        namespace: pod.namespace().to_owned(),
        name: pod.name().to_owned(),
        node: pod.node().to_owned(),
    })
}

async fn find(session: &Session, name: &str) -> Result<Pod> {
    let keep = |pod: braid_cluster::Pod| Some(Pod::from(pod));
    let mut found = session.list(session.namespace(), &format!("metadata.name={name}"), keep).await?;
    if found.len() > 1 {
        let namespaces = listed(found.iter().map(|pod| pod.namespace()), ", ");
        return Err(Error::Declined(format!("there is a pod {name} in each of {namespaces}; choose one with -n")));
    }
    found.pop().ok_or_else(|| {
        Error::Declined(match session.namespace() {
            Some(namespace) => format!("there is no pod {name} in namespace {namespace}; try -n or -A"),
            None => format!("there is no pod {name} in any namespace"),
        })
    })
}

/// Someone who may read only pods still gets most of the answer.
fn optional<T: Default>(listing: Result<T, braid_cluster::ApiError>) -> T {
    listing.inspect_err(|error| remark(Severity::Warning, error)).unwrap_or_default()
}

fn row(pod: &Pod, attachment: &Attachment<'_>, definitions: &Definitions, broken: &[InterfaceFault]) -> Row {
    let got = attachment.got.cloned().unwrap_or_default();
    let network = attachment.asked.map_or(got.name, Selection::qualified_name);
    let gravest = broken.iter().filter(|fault| fault.interface == got.interface).map(|fault| fault.kind).min();
    let state = match attachment.got {
        _ if pod.has_ended() => State::Ended,
        // Its network-status outlives a sandbox, as when the node has rebooted and the next ADD fails.
        _ if !pod.has_sandbox() => State::Waiting,
        Some(_) if gravest.is_some_and(Kind::cuts_off) => State::Broken,
        Some(_) if gravest.is_some() => State::Degraded,
        Some(_) => State::Attached,
        None if pod.lacks(attachment, definitions) => State::Missing,
        None => State::Unreported,
    };
    let plugins = definitions.get(&network).map_or(&[][..], |definition| definition.plugins());
    Row {
        plugins: plugins.iter().map(|plugin| plugin.kind.clone()).collect(),
        asked: attachment.asked.map(|asked| Asked {
            interface: asked.interface.clone(),
            addresses: asked.ips().into(),
            ipam_claim: asked.ipam_claim().map(str::to_owned),
        }),
        network,
        state,
        interface: got.interface,
        addresses: got.ips,
        mac: got.mac,
    }
}

impl Report for PodReport {
    fn write(&self, page: &mut Page) {
        page.fields([
            ("Pod", plain(format_args!("{}/{}", self.namespace, self.name))),
            ("Node", cell(&self.node)),
            ("Phase", plain(&self.phase)),
        ]);
        page.line([]);
        if self.networks.is_empty() {
            page.line([plain("Multus has reported no network for it.")]);
        } else {
            let rows = self.networks.iter().map(Row::cells);
            page.table(&["NETWORK", "ASKED", "STATE", "INTERFACE", "ADDRESSES"], &["MAC", "PLUGINS"], rows);
        }
        let failure = self.last_failure.as_ref().map(|failure| {
            let when = failure.time.map(|time| format!(", {} ago", age(time))).unwrap_or_default();
            format!("{} ({}{when})", if page.wide { &failure.message } else { &failure.cause }, failure.reason)
        });
        let remarks = [&self.problem, &self.warning, &failure];
        if remarks.iter().any(|remark| remark.is_some()) {
            let [problem, warning, failure] = remarks.map(|remark| remark.as_deref().unwrap_or_default());
            page.line([]);
            page.fields([
                ("Problem", span(BAD, problem)),
                ("Warning", span(WARY, warning)),
                ("Last failure", span(if self.is_well() { PLAIN } else { BAD }, failure)),
            ]);
        }
    }

    fn is_well(&self) -> bool {
        self.problem.is_none()
            && self.networks.iter().all(|row| matches!(row.state, State::Attached | State::Unreported | State::Ended))
    }
}

impl Row {
    fn cells(&self) -> Vec<crate::output::Span> {
        let asked = match &self.asked {
            None => "no".to_owned(),
            Some(Asked { interface: None, addresses, ipam_claim: None }) if addresses.is_empty() => "yes".to_owned(),
            Some(Asked { interface, addresses, ipam_claim }) => {
                let claim = ipam_claim.as_ref().map(|name| format!("ipamclaim/{name}"));
                listed(interface.iter().chain(addresses).chain(&claim), ",")
            }
        };
        let style = match self.state {
            State::Attached => GOOD,
            State::Waiting => WARY,
            State::Missing | State::Broken | State::Degraded => BAD,
            State::Unreported | State::Ended => PLAIN,
        };
        vec![
            cell(&self.network),
            cell(asked),
            span(style, format_args!("{:?}", self.state)),
            cell(&self.interface),
            cell(listed(&self.addresses, ",")),
            cell(&self.mac),
            cell(listed(&self.plugins, ",")),
        ]
    }
}
