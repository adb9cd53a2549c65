//! `detect_conflicts`: the agent's second probe, for a foreign host that is too slow for the ADD's.
//!
//! The pod has the address by then, and may be using it. So the conflict is reported, and the choice left to an operator.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use braid_cluster::EventKind;
use braid_netlink::Namespace;
use braid_probe::{Conflict, LinkProbe};
use futures::StreamExt;
use ipnet::IpNet;
use tokio::sync::Notify;

use super::Node;
use super::record::Record;
use crate::lock;

/// For the main plugin to bring the interface up, and for the rest of a burst of ADDs to pass.
const DELAY: Duration = Duration::from_secs(1);
/// As long as RFC 5227 waits after its last probe.
const WINDOW: Duration = Duration::from_secs(2);
/// Each takes a thread.
const AT_ONCE: usize = 16;

/// The attachments that wait for their second probe. A plugin that acts alone ends before it is due.
#[derive(Default)]
pub(super) struct LateAnswers {
    waiting: Mutex<Vec<(Record, Vec<IpNet>)>>,
    added: Notify,
}

impl LateAnswers {
    pub(super) fn expect(&self, record: &Record, addresses: &[IpNet]) {
        lock(&self.waiting).push((record.clone(), addresses.to_vec()));
        self.added.notify_one();
    }
}

impl Node {
    /// Runs for as long as the agent does.
    pub(super) async fn report_late_answers(&self) {
        loop {
            self.late_answers.added.notified().await;
            let due = std::mem::take(&mut *lock(&self.late_answers.waiting));
            tokio::time::sleep(DELAY).await;
            let probe = |(record, addresses)| self.probe_again(record, addresses);
            futures::stream::iter(due).for_each_concurrent(AT_ONCE, probe).await;
        }
    }

    async fn probe_again(&self, record: Record, addresses: Vec<IpNet>) {
        let is_attached = || {
            let current = self.records.find(&record.holder, &record.network.name).ok().flatten();
            current.is_some_and(|current| current.is_settled())
        };
        let netns = record
            .sandbox
            .as_ref()
            .filter(|_| is_attached())
            .and_then(|sandbox| Namespace::of_sandbox(sandbox, &self.host));
        let (Some(netns), ifname) = (netns, record.holder.ifname.clone()) else { return };
        let listened = tokio::task::spawn_blocking(move || listen(&netns, &ifname, &addresses)).await;
        // After a DEL, the answer may be the next holder's.
        let conflicts = listened.ok().and_then(Result::ok).filter(|_| is_attached()).unwrap_or_default();
        for Conflict { address, mac, .. } in conflicts.iter().filter(|it| !it.answers_for_every_address) {
            let (podref, ifname) = (&record.holder.podref, &record.holder.ifname);
            let message = format!(
                "host {mac} also has {address} of {ifname}, and answered too late for the check; \
                 exclude the address from the range, and then delete this pod"
            );
            self.address_conflicts.inc();
            tracing::error!(pod = podref, "{message}");
            self.publish(podref, &record.pod_uid, EventKind::Warning, "DuplicateAddress", &message).await;
        }
    }
}

fn listen(namespace: &Namespace, ifname: &str, addresses: &[IpNet]) -> Result<Vec<Conflict>, braid_probe::Error> {
    let (pod, started) = (namespace.netlink()?, Instant::now());
    let (link, held) = (pod.link(ifname)?, pod.all_addresses()?);
    // An address that has been handed on to a virtual machine is answered for by that.
    let is_held = |net: &&IpNet| held.iter().any(|it| it.link == link.index && it.net.addr() == net.addr());
    let mut probe =
        LinkProbe::open(namespace, &pod, &link, &Vec::from_iter(addresses.iter().filter(is_held).copied()))?;
    while !probe.poll()? || started.elapsed() < WINDOW {
        std::thread::sleep(braid_probe::POLL_INTERVAL);
    }
    // Linux answers for an address on each interface that hears the probe, and the pod may have two on one segment.
    let own = pod.links()?;
    Ok(probe.conflicts().into_iter().filter(|conflict| own.iter().all(|link| link.mac != conflict.mac)).collect())
}
