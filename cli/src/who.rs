//! `who`: who has an address, and why it is still held.

use std::net::IpAddr;

use braid_reconciler::{Held, Verdict};
use jiff::Timestamp;
use serde::Serialize;

use crate::addresses::{self, NamespaceRecords, scoped};
use crate::error::Result;
use crate::options::Address;
use crate::output::{GOOD, Page, Report, WARY, age, listed, plain, span};
use crate::pods::{Pod, UNFINISHED};
use crate::session::Session;

#[derive(Serialize)]
pub(crate) struct WhoReport {
    address: IpAddr,
    holders: Vec<Holder>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    /// `namespace/name`.
    pod: String,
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

pub(crate) async fn run(session: &Session, asked: &Address) -> Result<WhoReport> {
    let address = asked.address;
    let reports_it = |pod: &Pod| pod.interfaces().iter().any(|entry| entry.ips.contains(&address));
    let keep = |pod: braid_cluster::Pod| Some(Pod::from(pod)).filter(|pod| pod.has_sandbox() && reports_it(pod));
    let pods = session.list(session.target.chosen_namespace(), UNFINISHED, keep);
    let (namespaces, users) = tokio::join!(addresses::namespaces(session), pods);
    let (namespaces, users) = (namespaces?, users?);

    // Pods also get addresses from DHCP, host-local and their annotations, which only their status tells.
    let mut reported: Vec<_> = users.iter().flat_map(|pod| holders_from_status(pod, address)).collect();
    let mut holders = Vec::new();
    for (records, held) in addresses::holders(&namespaces, session, asked) {
        let mut holder = holder_from_records(records, held);
        let same = |other: &Holder| other.pod == holder.pod && records.inventory.pod(held).is_some();
        if let Some(status) = reported.iter().position(same).map(|at| reported.remove(at)) {
            holder.networks = status.networks;
            holder.since = holder.since.or(status.since);
            if holder.interface.is_empty() {
                holder.interface = status.interface;
            }
        }
        holders.push(holder);
    }
    holders.extend(reported.into_iter().filter(|_| asked.network_name.is_none()));
    Ok(WhoReport { address, holders })
}

fn holder_from_records(NamespaceRecords { namespace, inventory, .. }: &NamespaceRecords, held: &Held) -> Holder {
    let verdict = inventory.verdict(held);
    let definitions =
        inventory.definitions.iter().filter(|each| held.pool.as_ref().is_some_and(|pool| each.uses(pool)));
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
    Holder {
        pod: held.holder.podref.clone(),
        node: inventory.node(held).unwrap_or_default().to_owned(),
        interface: held.holder.ifname.clone(),
        networks: definitions.map(|each| each.name.clone()).collect(),
        network_name: held.network_name.clone(),
        since: held.reservation.as_ref().map(|reservation| reservation.created),
        state: addresses::state(&verdict),
        why: format!("{verdict}{next_step}"),
        sandbox: if held.is_parked() { String::new() } else { held.holder.id.clone() },
        records: entry.into_iter().chain(reservation).collect(),
    }
}

fn holders_from_status(pod: &Pod, address: IpAddr) -> impl Iterator<Item = Holder> {
    pod.interfaces().iter().filter(move |entry| entry.ips.contains(&address)).map(|entry| Holder {
        pod: pod.qualified_name(),
        node: pod.node().to_owned(),
        interface: entry.interface.clone(),
        networks: vec![entry.name.clone()],
        since: pod.created(),
        state: "Reported",
        why: "its pod reports it, and Whereabouts has no record of that".to_owned(),
        ..Holder::default()
    })
}

impl Report for WhoReport {
    fn write(&self, page: &mut Page) {
        if self.holders.is_empty() {
            page.line([plain(format_args!("Nobody holds {}.", self.address))]);
        }
        for (index, holder) in self.holders.iter().enumerate() {
            if index > 0 {
                page.line([]);
            }
            let wide = |text: String| plain(if page.wide { text } else { String::new() });
            let (sandbox, records) = (wide(holder.sandbox.clone()), wide(listed(&holder.records, ", ")));
            let is_ordinary = matches!(holder.state, "InUse" | "Sticky" | "Reported");
            page.fields([
                ("Address", plain(scoped(self.address, &holder.network_name))),
                ("Pod", plain(&holder.pod)),
                ("Node", plain(&holder.node)),
                ("Interface", plain(&holder.interface)),
                ("Network", plain(listed(&holder.networks, ", "))),
                ("Age", plain(holder.since.map(age).unwrap_or_default())),
                ("Held because", span(if is_ordinary { GOOD } else { WARY }, &holder.why)),
                ("Sandbox", sandbox),
                ("Records", records),
            ]);
        }
    }

    fn is_well(&self) -> bool {
        !self.holders.is_empty()
    }
}
