//! `release`: freeing one address by hand, or having a sticky one replaced.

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
    /// The pod, the IPAMClaim or the foreign host, with its kind.
    owner: String,
    network_name: String,
    state: &'static str,
    why: String,
    sticky: bool,
    outcome: ReleaseOutcome,
    #[serde(skip)]
    may_be_live: bool,
    #[serde(skip)]
    is_claimed: bool,
    /// The command that gives a sticky address's next pod another one.
    #[serde(skip)]
    renumber_command: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
enum ReleaseOutcome {
    Released,
    /// It is sticky, and now waits for its StatefulSet's next pod.
    Parked,
    /// It is sticky, and its StatefulSet's next pod will get another one and free it.
    Renumbered,
    Refused,
    /// Somebody else wrote its records meanwhile.
    Changed,
}

#[derive(Clone, Copy)]
pub(crate) struct Flags {
    pub(crate) dry_run: bool,
    pub(crate) force: bool,
    pub(crate) renumber: bool,
}

pub(crate) async fn run(session: &Session, asked: &Address, flags: Flags) -> Result<ReleaseReport> {
    let namespaces = addresses::namespaces(session).await?;
    let mut found = addresses::holders(&namespaces, session, asked);
    if flags.renumber && !found.is_empty() {
        if let Some(claim) = found.iter().find_map(|(_, held)| held.ipam_claim()) {
            let advice = "stop its pods, then delete the claim and create it again";
            return Err(Error::Declined(format!("{} belongs to IPAMClaim {claim}: {advice}", asked.address)));
        }
        found.retain(|(_, held)| is_sticky(held));
        if found.is_empty() {
            let advice = "its pod's successor does not inherit it, so just delete the pod";
            return Err(Error::Declined(format!("{} is not sticky: {advice}", asked.address)));
        }
    }
    let mut holders = Vec::new();
    for (records, held) in select_holders(found, asked.address)? {
        let mut verdict = records.reclaimer.verdict(held).await?;
        let outcome = if flags.renumber {
            let is_marked = flags.dry_run || records.reclaimer.renumber(held).await?;
            if is_marked { ReleaseOutcome::Renumbered } else { ReleaseOutcome::Changed }
        } else if (may_be_live(&verdict) || verdict == Verdict::Persistent) && !flags.force {
            ReleaseOutcome::Refused
        } else if flags.dry_run {
            ReleaseOutcome::Released
        } else {
            let guard = if verdict.may_go() { Guard::Verdict } else { Guard::Force };
            match records.reclaimer.release(&records.inventory, held, guard).await? {
                Outcome::Freed => ReleaseOutcome::Released,
                Outcome::Parked => ReleaseOutcome::Parked,
                Outcome::Changed => ReleaseOutcome::Changed,
                Outcome::Kept(newer) => {
                    verdict = newer;
                    ReleaseOutcome::Changed
                }
            }
        };
        let holder = Holder {
            pod: held.holder.podref.clone(),
            owner: addresses::owner_of(held),
            is_claimed: held.ipam_claim().is_some(),
            network_name: held.network_name.clone(),
            state: addresses::state(&verdict),
            why: verdict.to_string(),
            sticky: is_sticky(held),
            outcome,
            may_be_live: may_be_live(&verdict),
            renumber_command: renumber_command(session, asked),
        };
        holder.warn_of_force();
        holders.push(holder);
    }
    Ok(ReleaseReport { address: asked.address, dry_run: flags.dry_run, holders })
}

fn is_sticky(held: &Held) -> bool {
    held.owner().is_some_and(|owner| owner.stateful_set.is_some())
}

fn renumber_command(session: &Session, asked: &Address) -> String {
    let (address, scope) = (asked.address.to_string(), asked.network_name.as_ref());
    let scope = scope.map(|name| format!("--network-name={name}"));
    session.kubectl(&Vec::from_iter(["braid", "release", &address, "--renumber"].into_iter().chain(scope.as_deref())))
}

impl Holder {
    fn warn_of_force(&self) {
        let Self { pod, renumber_command, .. } = self;
        match self.outcome {
            ReleaseOutcome::Released if self.state == "Persistent" => {
                remark(
                    Severity::Warning,
                    "its IPAMClaim still lists it, and another pod may take it before the claim's next",
                );
            }
            _ if !self.may_be_live => {}
            ReleaseOutcome::Released | ReleaseOutcome::Parked if self.sticky => remark(
                Severity::Warning,
                format_args!(
                    "if pod {pod} still runs, its interface stays up and its node's agent claims the address again. To \
                     give it another address, wait for that, run `{renumber_command}`, and delete the pod"
                ),
            ),
            ReleaseOutcome::Released => {
                remark(Severity::Warning, "if its holder still runs, two pods can get this address");
            }
            _ => {}
        }
    }
}

/// One address of one network. Where a stale record lies beside a running pod's, only the stale one is meant.
fn select_holders<'a>(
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
        for Holder {
            pod, owner, is_claimed, network_name, why, sticky, outcome, may_be_live, renumber_command, ..
        } in &self.holders
        {
            let address = scoped(self.address, network_name);
            let line = match outcome {
                ReleaseOutcome::Released if self.dry_run => format!("Would release {address} from {owner}: {why}."),
                ReleaseOutcome::Released => format!("Released {address} from {owner}."),
                // Freeing it next would let another pod have it beside the one that may run.
                ReleaseOutcome::Parked if *may_be_live => {
                    format!("Released {address} from pod {pod}. It is sticky, and is kept for a pod of that name.")
                }
                ReleaseOutcome::Parked => format!(
                    "Released {address} from pod {pod}. It is sticky, and is kept for the next pod of that name; \
                     release it again to free it."
                ),
                ReleaseOutcome::Renumbered => format!(
                    "{} {address} for renumbering.{} The next pod {pod} gets another address, and frees this one.",
                    if self.dry_run { "Would mark" } else { "Marked" },
                    if *may_be_live { " Its pod keeps it until you delete the pod." } else { "" },
                ),
                ReleaseOutcome::Refused => {
                    let mut advice = "Pass --force only if you know that nothing uses it".to_owned();
                    if *is_claimed {
                        advice += ". It is freed once the IPAMClaim and its pods are deleted";
                    } else if *sticky {
                        advice +=
                            &format!(". To give the pod another address, run `{renumber_command}`, and delete it");
                    }
                    remark(Severity::Error, format_args!("{address} is held by {owner}: {why}. {advice}."));
                    continue;
                }
                ReleaseOutcome::Changed => {
                    remark(Severity::Error, format_args!("the holder of {address} changed meanwhile; try again"));
                    continue;
                }
            };
            page.line([plain(line)]);
        }
    }

    fn is_well(&self) -> bool {
        !self.holders.iter().any(|holder| matches!(holder.outcome, ReleaseOutcome::Refused | ReleaseOutcome::Changed))
    }
}
