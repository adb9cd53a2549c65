//! `who`: who has an address, or those of a range or a network, and why each is still held.

mod query;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use braid_cluster::NetworkStatus;
use braid_netconf::whereabouts::Storage;
use braid_reconciler::{Held, Verdict};
use jiff::Timestamp;
use serde::Serialize;

pub(crate) use self::query::Query;
use self::query::Subject;
use crate::addresses::{self, NamespaceRecords, scoped};
use crate::error::{Error, Result};
use crate::networks::{self, Definitions};
use crate::output::{GOOD, Page, Report, Severity, Span, WARY, age, cell, listed, plain, remark, span};
use crate::pods::{Pod, UNFINISHED};
use crate::session::Session;

#[derive(Serialize)]
pub(crate) struct WhoReport {
    #[serde(flatten)]
    subject: Subject,
    holders: Vec<Holder>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    address: IpAddr,
    /// `namespace/name`.
    pod: String,
    /// The IPAMClaim that owns the address, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    ipam_claim: Option<String>,
    /// The host that answered for an address that is set aside.
    #[serde(skip_serializing_if = "Option::is_none")]
    foreign_mac: Option<String>,
    node: String,
    interface: String,
    /// The definitions that it may have come from.
    networks: Vec<String>,
    network_name: String,
    since: Option<Timestamp>,
    state: &'static str,
    why: String,
    sandbox: String,
    /// The objects that record it.
    records: Vec<String>,
}

/// What pods' network-status says, by the address and the pod's `namespace/name`.
type Reported = BTreeMap<(IpAddr, String), Vec<Holder>>;

pub(crate) async fn run(session: &Session, Query { subject, network_name }: &Query) -> Result<WhoReport> {
    let (definitions, _) = networks::load_readable(session).await?;
    // For a network, -n says where it is defined. Its pods may be anywhere.
    let (network, namespace) = match subject {
        Subject::Network(name) => (Some(find_network(session, &definitions, name)?), None),
        _ => (None, session.target.chosen_namespace()),
    };
    let ranges = network.iter().flat_map(|name| &definitions[name].whereabouts).flat_map(|each| &each.ranges);
    let subnets: Vec<_> = ranges.map(|range| range.subnet()).collect();
    let is_asked_for = |address, name: &String| subject.contains(address) || network.as_ref() == Some(name);
    let is_of_interest =
        |address, name: &String| is_asked_for(address, name) || subnets.iter().any(|subnet| subnet.contains(&address));
    let namespaces = addresses::namespaces_if_permitted(session).await?;
    let namespace = match (&namespaces, session.namespace()) {
        (None, Some(own)) => {
            let seen =
                format_args!("you may not read Whereabouts' records, so this is only what the pods of {own} report");
            remark(Severity::Warning, seen);
            Some(own)
        }
        _ => namespace,
    };
    let mut reported = read_statuses(session, namespace, &definitions, is_of_interest).await?;

    let mut holders = Vec::new();
    for records in namespaces.iter().flatten() {
        let left_over = records.leftovers().filter(|(_, of)| network.as_ref().is_some_and(|name| of.contains(name)));
        let left_over: HashSet<_> = left_over.map(|(held, _)| held.key()).collect();
        for held in &records.inventory.held {
            let is_wanted = match &network {
                Some(name) => left_over.contains(&held.key()) || uses_up(records, name, held),
                None => subject.contains(held.address) && addresses::is_covered(session, &records.inventory, held),
            };
            if is_wanted && network_name.as_ref().is_none_or(|name| *name == held.network_name) {
                // The pods that share an IPAMClaim's address each get a row. With none, the claim itself does.
                let is_kept = |pod: &&Held| !records.inventory.verdict(pod).may_go();
                let pods = Vec::from_iter(held.attachments().iter().filter(is_kept));
                for user in if pods.is_empty() { vec![held] } else { pods } {
                    let ipam_claim = held.ipam_claim().map(|claim| claim.to_string());
                    holders.push(Holder { ipam_claim, ..holder_from_records(records, user, &mut reported) });
                }
            }
        }
    }
    // Pods also get addresses from DHCP, host-local and their annotations, which only their status tells.
    let unrecorded = reported.into_values().flatten().filter(|_| network_name.is_none());
    for mut holder in unrecorded.filter(|holder| is_asked_for(holder.address, &holder.networks[0])) {
        if namespaces.is_some() && definitions.get(&holder.networks[0]).is_some_and(|it| it.uses_ipam("whereabouts")) {
            holder.why = "its pod reports it, and Whereabouts has no record of that".to_owned();
        }
        holders.push(holder);
    }
    holders.sort_by_key(|holder| holder.address);
    Ok(WhoReport { subject: network.map_or_else(|| subject.clone(), Subject::Network), holders })
}

/// The `namespace/name` of the one network that `name` stands for.
fn find_network(session: &Session, definitions: &Definitions, name: &str) -> Result<String> {
    let found = definitions.iter().filter(|(qualified, each)| {
        *qualified == name || (each.name == name && session.target.covers(&each.namespace))
    });
    match &found.map(|(qualified, _)| qualified).collect::<Vec<_>>()[..] {
        [only] => Ok((*only).clone()),
        [] => Err(Error::Declined(format!("there is no network {name}; `kubectl get net-attach-def -A` lists them"))),
        several => Err(Error::Declined(format!("{name} may be any of {}; name one", listed(several, ", ")))),
    }
}

/// Whether the record keeps the network from giving out an address, whichever network it was made for.
fn uses_up(NamespaceRecords { inventory, .. }: &NamespaceRecords, name: &str, held: &Held) -> bool {
    inventory.definitions.iter().filter(|each| each.name == name).any(|each| {
        let is_reserved = held.reservation.is_some()
            && held.network_name == each.network.network_name
            && each.network.storage != Storage::PoolOnly;
        (is_reserved || held.pool.as_ref().is_some_and(|pool| each.uses(pool))) && addresses::issues(each, held.address)
    })
}

async fn read_statuses(
    session: &Session,
    namespace: Option<&str>,
    definitions: &Definitions,
    is_of_interest: impl Fn(IpAddr, &String) -> bool,
) -> Result<Reported> {
    let mut reported = Reported::new();
    let note = |pod: braid_cluster::Pod| {
        let pod = Pod::from(pod);
        for entry in pod.interfaces() {
            for address in entry.ips.iter().filter(|address| is_of_interest(**address, &entry.name)) {
                let holder = holder_from_status(&pod, entry, *address, definitions);
                reported.entry((*address, pod.qualified_name())).or_default().push(holder);
            }
        }
        None::<()>
    };
    session.list(namespace, UNFINISHED, note).await?;
    Ok(reported)
}

/// Takes what the holder's pod says of the address out of `reported`.
fn holder_from_records(records: &NamespaceRecords, held: &Held, reported: &mut Reported) -> Holder {
    let NamespaceRecords { namespace, inventory, .. } = records;
    let verdict = inventory.verdict(held);
    let status = inventory.pod(held).and_then(|_| reported.get_mut(&(held.address, held.holder.podref.clone()))?.pop());
    let entry = held.pool.as_ref().filter(|_| held.in_pool).map(|pool| format!("IPPool {namespace}/{}", pool.name()));
    let reservation = held.reservation.as_ref().map(|_| {
        let name = braid_netconf::whereabouts::names::reservation_name(&held.network_name, held.address);
        format!("OverlappingRangeIPReservation {namespace}/{name}")
    });
    let next_step = match verdict {
        Verdict::NodeUnreachable { .. } | Verdict::MaybeOnUnreachableNode { .. } | Verdict::AwaitingNode { .. } => {
            "; see `kubectl braid doctor`"
        }
        _ if verdict.may_go() => "; the reconciler's next pass frees it, or `kubectl braid release` does now",
        _ => "",
    };
    let mut holder = Holder {
        address: held.address,
        pod: held.holder.podref.clone(),
        ipam_claim: None,
        foreign_mac: addresses::foreign_mac(held).map(str::to_owned),
        node: inventory.node(held).unwrap_or_default().to_owned(),
        interface: held.holder.ifname.clone(),
        networks: addresses::networks_of(inventory, held),
        network_name: held.network_name.clone(),
        since: held.reservation.as_ref().map(|reservation| reservation.created),
        state: addresses::state(&verdict),
        why: format!("{verdict}{next_step}"),
        sandbox: if held.is_parked() || held.pod_name().is_none() { String::new() } else { held.holder.id.clone() },
        records: entry.into_iter().chain(reservation).collect(),
    };
    if let Some(status) = status {
        holder.networks = status.networks;
        holder.since = holder.since.or(status.since);
        if holder.interface.is_empty() {
            holder.interface = status.interface;
        }
    }
    holder
}

fn holder_from_status(pod: &Pod, entry: &NetworkStatus, address: IpAddr, definitions: &Definitions) -> Holder {
    let plugins = definitions.get(&entry.name).map_or(&[][..], |definition| definition.plugins());
    Holder {
        address,
        pod: pod.qualified_name(),
        ipam_claim: None,
        foreign_mac: None,
        node: pod.node().to_owned(),
        interface: entry.interface.clone(),
        networks: vec![entry.name.clone()],
        network_name: String::new(),
        since: pod.created(),
        state: "Reported",
        why: match plugins.iter().map(braid_netconf::ipam_type).find(|kind| !kind.is_empty()) {
            Some(kind) => format!("its pod reports it, on a network whose addresses come from {kind}"),
            None => "its pod reports it".to_owned(),
        },
        sandbox: String::new(),
        records: Vec::new(),
    }
}

impl Holder {
    fn styled(&self, text: &str) -> Span {
        span(if matches!(self.state, "InUse" | "Sticky" | "Persistent" | "Reported") { GOOD } else { WARY }, text)
    }

    fn write(&self, page: &mut Page) {
        let wide = |text: String| plain(if page.wide { text } else { String::new() });
        let (sandbox, records) = (wide(self.sandbox.clone()), wide(listed(&self.records, ", ")));
        page.fields([
            ("Address", plain(scoped(self.address, &self.network_name))),
            ("IPAMClaim", plain(self.ipam_claim.as_deref().unwrap_or_default())),
            ("Pod", plain(&self.pod)),
            ("Node", plain(&self.node)),
            ("Interface", plain(&self.interface)),
            ("Network", plain(listed(&self.networks, ", "))),
            ("Age", plain(self.since.map(age).unwrap_or_default())),
            ("Held because", self.styled(&self.why)),
            ("Sandbox", sandbox),
            ("Records", records),
        ]);
    }

    fn cells(&self) -> Vec<Span> {
        let claim = self.ipam_claim.as_ref().map(|name| format!("ipamclaim/{name}"));
        let owner = claim.or(self.foreign_mac.as_ref().map(|mac| format!("host/{mac}")));
        vec![
            plain(self.address),
            cell(&self.pod),
            cell(&self.node),
            cell(listed(&self.networks, ",")),
            self.styled(self.state),
            cell(self.since.map(age).unwrap_or_default()),
            cell(owner.unwrap_or_default()),
            cell(&self.interface),
            cell(&self.network_name),
            plain(&self.why),
        ]
    }
}

impl Report for WhoReport {
    fn write(&self, page: &mut Page) {
        if self.holders.is_empty() {
            return page.line([plain(format_args!("Nobody holds {}.", self.subject))]);
        }
        if !matches!(self.subject, Subject::Address(_)) {
            let columns = ["ADDRESS", "POD", "NODE", "NETWORK", "STATE", "AGE", "OWNER"];
            let wide = ["INTERFACE", "NETWORK-NAME", "HELD-BECAUSE"];
            return page.table(&columns, &wide, self.holders.iter().map(Holder::cells));
        }
        for (index, holder) in self.holders.iter().enumerate() {
            if index > 0 {
                page.line([]);
            }
            holder.write(page);
        }
    }

    fn is_well(&self) -> bool {
        !self.holders.is_empty()
    }
}
