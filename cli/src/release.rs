//! `release`: freeing one address by hand.

use std::collections::BTreeSet;
use std::net::IpAddr;

use braid_reconciler::{Guard, Held, Outcome, Verdict};
use serde::Serialize;

use crate::addresses::{self, NamespaceRecords, may_be_live, scoped};
use crate::error::{Error, Result};
use crate::options::Address;
use crate::output::{Page, Report, Severity, listed, plain, remark};
use crate::session::Session;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReleaseReport {
    address: IpAddr,
    dry_run: bool,
    holders: Vec<Holder>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    pod: String,
    network_name: String,
    state: &'static str,
    why: String,
    outcome: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
enum Fate {
    Released,
    /// It is sticky, and now waits for its StatefulSet's next pod.
    Parked,
    Refused,
    /// Somebody else wrote its records meanwhile.
    Changed,
}

pub(crate) async fn run(session: &Session, asked: &Address, dry_run: bool, force: bool) -> Result<ReleaseReport> {
    let namespaces = addresses::namespaces(session).await?;
    let mut holders = Vec::new();
    for (records, held) in choose(addresses::holders(&namespaces, session, asked), asked.address)? {
        let mut verdict = records.reclaimer.verdict(held).await?;
        let outcome = if may_be_live(&verdict) && !force {
            Fate::Refused
        } else if dry_run {
            Fate::Released
        } else {
            let guard = if verdict.may_go() { Guard::Verdict } else { Guard::Force };
            match records.reclaimer.release(&records.inventory, held, guard).await? {
                Outcome::Freed => Fate::Released,
                Outcome::Parked => Fate::Parked,
                Outcome::Changed => Fate::Changed,
                Outcome::Kept(newer) => {
                    verdict = newer;
                    Fate::Changed
                }
            }
        };
        if outcome == Fate::Released && may_be_live(&verdict) {
            remark(Severity::Warning, "if its holder still runs, two pods can get this address");
        }
        let (pod, network_name) = (held.holder.podref.clone(), held.network_name.clone());
        holders.push(Holder {
            pod,
            network_name,
            state: addresses::state(&verdict),
            why: verdict.to_string(),
            outcome,
        });
    }
    Ok(ReleaseReport { address: asked.address, dry_run, holders })
}

/// One address of one network. Where a stale record lies beside a running pod's, only the stale one is meant.
fn choose<'a>(
    mut holders: Vec<(&'a NamespaceRecords, &'a Held)>,
    address: IpAddr,
) -> Result<Vec<(&'a NamespaceRecords, &'a Held)>> {
    let names: BTreeSet<_> = holders.iter().map(|(_, held)| format!("{:?}", held.network_name)).collect();
    if names.len() > 1 {
        let names = listed(names, ", ");
        return Err(Error::Declined(format!(
            "{address} is held in several networks; pass --network-name with one of {names}"
        )));
    }
    let in_use = |(records, held): &(&NamespaceRecords, &Held)| records.inventory.verdict(held) == Verdict::InUse;
    if !holders.iter().all(in_use) {
        holders.retain(|holder| !in_use(holder));
    }
    if holders.is_empty() {
        return Err(Error::Declined(format!("Whereabouts has no record of {address}")));
    }
    Ok(holders)
}

impl Report for ReleaseReport {
    fn write(&self, page: &mut Page) {
        for Holder { pod, network_name, why, outcome, .. } in &self.holders {
            let address = scoped(self.address, network_name);
            let line = match outcome {
                Fate::Released if self.dry_run => format!("Would release {address} from pod {pod}: {why}."),
                Fate::Released => format!("Released {address} from pod {pod}."),
                Fate::Parked => format!(
                    "Released {address} from pod {pod}. It is sticky, and is kept for the next pod of that name; \
                     release it again to free it."
                ),
                Fate::Refused => {
                    let advice = "Pass --force only if you know that nothing uses it";
                    remark(Severity::Error, format_args!("{address} is held by pod {pod}: {why}. {advice}."));
                    continue;
                }
                Fate::Changed => {
                    remark(Severity::Error, format_args!("the holder of {address} changed meanwhile; look again"));
                    continue;
                }
            };
            page.line([plain(line)]);
        }
    }

    fn is_well(&self) -> bool {
        self.holders.iter().all(|holder| matches!(holder.outcome, Fate::Released | Fate::Parked))
    }
}
