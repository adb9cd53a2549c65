//! Decides whether an address that was granted may be used: no pod on this node has it, and no host answers for it.

use std::ops::ControlFlow::{self, Continue};
use std::time::Duration;

use braid_cni::{Code, Error, Mac};
use braid_probe::{LinkProbe, POLL_INTERVAL};
use ipnet::IpNet;

use super::{Command, LeaseTask};
use crate::client::machine::{Ack, Action};
use crate::daemon::conflict::{self, Conflict};
use crate::daemon::events::LeaseEvent;
use crate::interface::DropInBackground;
use crate::sys;

/// How long answers are still heard after the probe: `ANNOUNCE_WAIT` of RFC 5227, which no ADD can wait out.
const LATE_ANSWER_WAIT: Duration = Duration::from_secs(2);
pub(super) const LATE_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// A probe that has found no owner so far.
pub(super) struct OpenProbe {
    probe: DropInBackground<LinkProbe>,
    until: Duration,
}

impl OpenProbe {
    /// The host that has answered. With `proxy`, one that answers for every address, and otherwise a real owner.
    fn responder(&self, proxy: bool) -> Option<Mac> {
        let conflicts = self.probe.get()?.conflicts();
        conflicts.into_iter().find(|conflict| conflict.answers_for_every_address == proxy).map(|conflict| conflict.mac)
    }

    /// `Some(true)` if every answer so far is understood, and `None` if the link has failed.
    fn poll(&mut self) -> Option<bool> {
        self.probe.get_mut()?.poll().inspect_err(|error| tracing::warn!("{error}")).ok()
    }
}

impl LeaseTask {
    /// Accepts or declines an address that the interface does not have yet.
    pub(super) async fn verify(&mut self, ack: Ack) -> ControlFlow<(), Option<Action>> {
        let address = ack.address.addr();
        let probe = self.probe(ack.address.into()).await?;
        let host = probe.as_ref().and_then(|probe| probe.responder(false));
        // A pod on this node answers a probe too, but more is known of it, and it can be defended.
        match (conflict::find(&self.leases, self.owner(), address, self.socket.as_ref()).await, host) {
            (None, None) => {
                self.leases.set_claim(&self.owner().key, conflict::Claim::new(self.owner(), address));
                self.host_with_address = None;
                self.listen_for_late_answers(probe, ack.address.into());
                Continue(Some(self.machine.accept(ack)))
            }
            (None, Some(host)) => self.give_way(&ack, host).await,
            (Some(Conflict::SameClient(_)), _) if self.address().is_some() => Continue(None),
            (Some(Conflict::SameClient(other)), _) => {
                let (sandbox, ifname) = (other.container_id.chars().take(13).collect::<String>(), other.ifname);
                let message = format!(
                    "{address} is in use on {ifname} of sandbox {sandbox}, which has the same DHCP client id; \
                     remove that sandbox, or give each attachment its own id"
                );
                self.fail(Error::new(Code::TRY_AGAIN, message).within(self.error_context()))
            }
            (Some(Conflict::OtherClient(other)), _) => {
                tracing::warn!("declining {address}, which {other} has; the DHCP server may have lost its leases");
                self.leases.ask(&other, Command::Defend).await;
                Continue(Some(self.machine.decline(sys::now(), &ack, None)))
            }
        }
    }

    /// Reads what has come since the probe. A host that answers now is too late to keep the address from the pod.
    pub(super) fn check_late_answers(&mut self) {
        let (Some(mut probe), Some(address)) = (self.probe.take(), self.address()) else { return };
        let Some(is_understood) = probe.poll() else { return };
        match probe.responder(false).filter(|_| is_understood) {
            Some(host) => {
                self.report(LeaseEvent::Conflict(host.clone()), address.into());
                self.host_with_address = Some(host);
            }
            None => self.probe = Some(probe).filter(|probe| !is_understood || sys::now() < probe.until),
        }
    }

    /// Whether the lease should end with a DECLINE, so that the next pod does not get an address that a host has.
    pub(super) fn ends_with_decline(&self) -> bool {
        self.host_with_address.as_ref().is_some_and(|host| self.may_decline(host))
    }

    /// `None` if the network asks for no probe, or if it fails, which is no reason to keep a pod from its network.
    async fn probe(&mut self, address: IpNet) -> ControlFlow<(), Option<OpenProbe>> {
        if !self.owner().detect_conflicts {
            return Continue(None);
        }
        let probe = match self.with_interface(move |opened| opened.probe(address)).await? {
            Ok(probe) => probe,
            Err(error) => {
                tracing::warn!("{} is not probed: {error}", address.addr());
                None
            }
        };
        let Some(probe) = probe else { return Continue(None) };
        let mut probe = OpenProbe { probe: DropInBackground::new(probe), until: sys::now() + LATE_ANSWER_WAIT };
        while probe.poll() == Some(false) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Continue(Some(probe))
    }

    fn listen_for_late_answers(&mut self, probe: Option<OpenProbe>, address: IpNet) {
        let Some(mut probe) = probe else { return };
        if let Some(proxy) = probe.responder(true) {
            self.report(LeaseEvent::Proxy(proxy), address);
        }
        probe.probe.get_mut().into_iter().for_each(LinkProbe::ignore_own_mac);
        self.probe = Some(probe);
    }

    /// Does without an address for which `host` has answered.
    async fn give_way(&mut self, ack: &Ack, host: Mac) -> ControlFlow<(), Option<Action>> {
        // A running pod can have no other address, so it waits for this one. After a DECLINE it might wait for a day.
        if self.address().is_some() {
            if self.host_with_address.replace(host.clone()).as_ref() != Some(&host) {
                self.report(LeaseEvent::Conflict(host), ack.address.into());
            }
            return Continue(None);
        }
        if self.may_decline(&host) {
            self.report(LeaseEvent::Declined(host.clone()), ack.address.into());
            return Continue(Some(self.machine.decline(sys::now(), ack, Some(host))));
        }
        self.release_lease().await;
        let message = format!(
            "{host} answers for {}, and too many addresses have been declined already; \
             exclude that host's addresses from the DHCP server's pool",
            ack.address.addr()
        );
        self.fail(Error::new(Code::TRY_AGAIN, message).within(self.error_context()))
    }

    fn may_decline(&self, host: &Mac) -> bool {
        self.leases.declines.allow(sys::now(), &self.owner().key.network, host)
    }
}
