//! What a lease does next (RFC 2131, section 4.4).
//!
//! One thing sets this client apart from a host's: a pod's address is published once and cannot change. So after
//! losing its lease the machine goes on asking for that same address, and takes no other.
//!
//! Every moment is a `Duration` on one monotonic clock that the caller reads.

use std::net::Ipv4Addr;
use std::time::Duration;

use braid_cni::Mac;
use dhcproto::v4::OptionCode;
use ipnet::Ipv4Net;

use super::reply::{IpSettings, Reply, ReplyKind};
use super::request::{Kind, Request};

/// The RFC suggests 4 s, for 10 Mbit/s Ethernet. A new link often loses its first frame, and a pod is waiting.
const FIRST_RESEND: Duration = Duration::from_secs(1);
/// Servers offer one address to several clients in a burst and refuse all but one, so a prompt retry succeeds.
const FIRST_RESTART: Duration = Duration::from_millis(10);
/// For a server that has never named a lease time.
const DEFAULT_LEASE_SECONDS: u32 = 3600;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Timing {
    /// How long an answer to one message is expected.
    pub(crate) reply_timeout: Duration,
    /// The longest pause between two messages.
    pub(crate) longest_pause: Duration,
    /// How long the first acquisition may take.
    pub(crate) acquisition_timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lease {
    pub(crate) server: Ipv4Addr,
    /// The neighbour through which the server is reached.
    pub(crate) via: Ipv4Addr,
    pub(crate) renew_at: Duration,
    pub(crate) rebind_at: Duration,
    pub(crate) expires_at: Duration,
}

impl Lease {
    pub(crate) fn seconds_left(&self, now: Duration) -> u128 {
        self.expires_at.saturating_sub(now).as_millis().div_ceil(1000)
    }
}

/// Whether the client may use its address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseState {
    Held(Lease),
    /// Found in use, on terms that only the server knows. It stays until a server says no.
    Adopted,
    Lost,
}

impl LeaseState {
    /// The RELEASE for `address`, if there is a server to tell.
    pub(crate) fn release(self, address: Ipv4Addr, xid: u32) -> Option<Request> {
        let Self::Held(Lease { server, via, .. }) = self else { return None };
        Some(Request { kind: Kind::Release { address, server, via: Some(via) }, xid, secs: 0 })
    }
}

/// A server's grant of an address that the client is not using.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ack {
    pub(crate) address: Ipv4Net,
    lease: Lease,
    /// Only in the first acquisition.
    ip_settings: Option<IpSettings>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    Send(Request),
    /// See whether another interface has the address, and call [`StateMachine::accept`] or [`StateMachine::decline`].
    Verify(Ack),
    /// The first acquisition succeeded.
    Acquired(IpSettings, Lease),
    /// The first acquisition failed; the machine does nothing more.
    Failed(Failure),
    /// A server granted the address again. If it was lost, it goes back on the interface.
    Extended(Lease),
    /// The address must come off the interface.
    Lost(LossReason),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("no DHCP server answered {discovers} DISCOVERs")]
    NoOffer { discovers: u32 },
    #[error("DHCP server {server} offered {address} but did not answer the REQUEST")]
    NoAck { server: Ipv4Addr, address: Ipv4Addr },
    #[error("DHCP server {server} refused the REQUEST for {address} ({explanation:?})")]
    Refused { server: Ipv4Addr, address: Ipv4Addr, explanation: String },
    #[error("DHCP server {server} sent no valid subnet mask (option 1) with {address}")]
    NoMask { server: Ipv4Addr, address: Ipv4Addr },
    #[error("DHCP server {server} sent a lease time (option 51) that is zero or malformed with {address}")]
    BadLeaseTime { server: Ipv4Addr, address: Ipv4Addr },
    #[error("DHCP server {server} granted {address}, which another pod on this node has")]
    InUse { server: Ipv4Addr, address: Ipv4Addr },
    #[error("DHCP server {server} granted {address}, which {host} has")]
    Answered { server: Ipv4Addr, address: Ipv4Addr, host: Mac },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LossReason {
    Expired,
    Refused,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Selecting,
    Requesting {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    Rebooting,
    Bound,
    /// Bound, and asking every server to extend the lease before T1.
    RebindingEarly,
    Renewing,
    Rebinding,
    Stopped,
}

#[derive(Debug)]
pub(crate) struct StateMachine {
    timing: Timing,
    random: fastrand::Rng,
    /// `None` until the first ACK.
    claim: Option<(Ipv4Net, LeaseState)>,
    /// When the acquisition fails or the held address must go.
    limit: Duration,
    phase: Phase,
    phase_ends: Duration,
    next_send: Duration,
    /// Messages sent in this phase.
    sent: u32,
    /// Returns to DISCOVER since the last ACK.
    restarts: u32,
    trying_since: Duration,
    /// That of the last message.
    secs: u16,
    /// The last lease time that a server named, for an ACK that names none.
    lease_seconds: Option<u32>,
    xid: u32,
    /// When `xid` was first sent. A lease counts from then, so that it never ends later here than on the server.
    xid_sent: Duration,
    last_failure: Option<Failure>,
}

impl StateMachine {
    pub(crate) fn acquire(timing: Timing, seed: u64, now: Duration) -> Self {
        Self {
            timing,
            random: fastrand::Rng::with_seed(seed),
            claim: None,
            limit: now.saturating_add(timing.acquisition_timeout),
            phase: Phase::Selecting,
            phase_ends: Duration::MAX,
            next_send: now,
            sent: 0,
            restarts: 0,
            trying_since: now,
            secs: 0,
            lease_seconds: None,
            xid: 0,
            xid_sent: now,
            last_failure: None,
        }
    }

    /// Carries on where another process stopped.
    pub(crate) fn resume(timing: Timing, seed: u64, now: Duration, address: Ipv4Net, state: LeaseState) -> Self {
        let mut machine =
            Self { claim: Some((address, state)), limit: Duration::MAX, ..Self::acquire(timing, seed, now) };
        match state {
            LeaseState::Held(lease) if now < lease.expires_at => machine.bind(address, lease),
            // It ran out with nobody watching. The address is most likely still free, so ask before cutting it off.
            LeaseState::Held(_) => {
                machine.enter(Phase::Rebooting, now);
                machine.limit = machine.phase_ends;
            }
            LeaseState::Adopted => machine.enter(Phase::Rebooting, now),
            LeaseState::Lost => {}
        }
        machine
    }

    /// How long the first acquisition may take.
    pub(crate) fn acquisition_timeout(&self) -> Duration {
        self.timing.acquisition_timeout
    }

    /// When to call [`Self::on_time`] next.
    pub(crate) fn deadline(&self) -> Duration {
        self.next_send.min(self.phase_ends).min(self.limit)
    }

    /// Whether a message is out that a server may still answer.
    pub(crate) fn expects_reply(&self) -> bool {
        self.sent > 0
    }

    /// Whether the address is still in use although a request to every server has gone unanswered. Reaching T2 is not
    /// enough: where unicast does not get through, every lease is extended by rebinding, and none is in danger.
    pub(crate) fn is_expiring(&self) -> bool {
        match self.claim {
            Some((_, LeaseState::Held(_))) => self.phase == Phase::Rebinding && self.sent > 1,
            Some((_, LeaseState::Adopted)) => self.phase == Phase::Selecting && self.sent > 1,
            _ => false,
        }
    }

    pub(crate) fn on_time(&mut self, now: Duration) -> Vec<Action> {
        let mut actions = Vec::new();
        if now >= self.limit {
            if self.claim.is_none() {
                let failure = self.last_failure.take().unwrap_or(Failure::NoOffer { discovers: self.sent });
                return self.fail(failure);
            }
            actions.push(self.lose(LossReason::Expired, now));
        }
        while now >= self.phase_ends {
            match self.phase {
                Phase::Bound => self.enter(Phase::Renewing, now),
                Phase::RebindingEarly => self.enter(Phase::Bound, Duration::MAX),
                Phase::Renewing => self.enter(Phase::Rebinding, now),
                // Servers keep silent about a client that they have no record of (section 4.3.2).
                _ => self.restart(now),
            }
        }
        if now >= self.next_send {
            actions.extend(self.send(now));
        }
        actions
    }

    pub(crate) fn on_reply(&mut self, now: Duration, reply: &Reply) -> Vec<Action> {
        if !self.expects_reply() || reply.xid != self.xid || now >= self.limit {
            return Vec::new();
        }
        let asked = match (self.phase, self.claim) {
            (Phase::Selecting, _) => return self.on_offer(now, reply),
            (Phase::Requesting { server, .. }, _) => Some(server),
            (Phase::Renewing, Some((_, LeaseState::Held(lease)))) => Some(lease.server),
            _ => None,
        };
        let Some(server) = reply.server().or(asked) else { return Vec::new() };
        let same_address = self.claim.is_none_or(|(address, _)| address.addr() == reply.address);
        match reply.kind {
            // Behind a shared address, the ACK of a renewal may name the other server of a pair.
            ReplyKind::Ack if same_address && self.phase == Phase::Renewing => self.on_ack(reply, server),
            _ if asked.is_some_and(|asked| asked != server) => Vec::new(),
            ReplyKind::Offer => Vec::new(),
            ReplyKind::Ack if same_address => self.on_ack(reply, server),
            // Another pod's ADD prompted the early request, and must not cost this one its address before T1.
            ReplyKind::Ack | ReplyKind::Nak if self.phase == Phase::RebindingEarly => Vec::new(),
            ReplyKind::Ack | ReplyKind::Nak => self.on_refusal(now, reply),
        }
    }

    /// Starts to use the address.
    pub(crate) fn accept(&mut self, Ack { address, lease, ip_settings }: Ack) -> Action {
        self.bind(address, lease);
        ip_settings.map_or(Action::Extended(lease), |ip_settings| Action::Acquired(ip_settings, lease))
    }

    /// Tells the server that the address is in use, by `host` or else by a pod on this node, and starts over. The RFC suggests a pause of 10 s, against loops.
    /// A pod is waiting, so the pause is that after a NAK, which doubles.
    pub(crate) fn decline(&mut self, now: Duration, ack: &Ack, host: Option<Mac>) -> Action {
        let (address, server) = (ack.address.addr(), ack.lease.server);
        self.last_failure =
            Some(host.map_or(Failure::InUse { server, address }, |host| Failure::Answered { server, address, host }));
        self.restart(now);
        Action::Send(Request { kind: Kind::Decline { address, server }, xid: self.xid, secs: 0 })
    }

    /// Asks once, ahead of time, for the lease to be extended, so that a server that has lost it records it again. The
    /// request is broadcast, because dnsmasq answers a unicast one for a lease that it does not know with a NAK.
    pub(crate) fn rebind_early(&mut self, now: Duration) -> Option<Action> {
        if self.phase != Phase::Bound || now >= self.phase_ends {
            return None;
        }
        self.enter(Phase::RebindingEarly, now);
        let request = self.send(now);
        self.next_send = Duration::MAX;
        request
    }

    /// Makes the next message due now, if one is unanswered: those before it could not be sent.
    pub(crate) fn retransmit_now(&mut self, now: Duration) {
        if self.expects_reply() {
            self.next_send = now;
        }
    }

    /// The RELEASE for whatever a server may be holding for this client.
    pub(crate) fn release(&mut self) -> Option<Request> {
        let xid = self.random.u32(..);
        if let Phase::Requesting { address, server } = self.phase {
            return Some(Request { kind: Kind::Release { address, server, via: None }, xid, secs: 0 });
        }
        self.claim.and_then(|(address, state)| state.release(address.addr(), xid))
    }

    fn on_offer(&mut self, now: Duration, reply: &Reply) -> Vec<Action> {
        let (ReplyKind::Offer, Some(server)) = (reply.kind, reply.server()) else { return Vec::new() };
        match self.claim {
            Some((address, LeaseState::Lost)) if address.addr() != reply.address => Vec::new(),
            Some((address, _)) if address.addr() != reply.address => vec![self.lose(LossReason::Refused, now)],
            _ => {
                self.last_failure = Some(Failure::NoAck { server, address: reply.address });
                self.lease_seconds = reply.seconds(OptionCode::AddressLeaseTime).filter(|seconds| *seconds > 0);
                self.enter(Phase::Requesting { address: reply.address, server }, now);
                self.send(now).into_iter().collect()
            }
        }
    }

    fn on_ack(&mut self, reply: &Reply, server: Ipv4Addr) -> Vec<Action> {
        let seconds = match reply.seconds(OptionCode::AddressLeaseTime) {
            Some(seconds @ 1..) => *self.lease_seconds.insert(seconds),
            None if !reply.has(OptionCode::AddressLeaseTime) => self.lease_seconds.unwrap_or(DEFAULT_LEASE_SECONDS),
            _ => {
                self.last_failure = Some(Failure::BadLeaseTime { server, address: reply.address });
                return Vec::new();
            }
        };
        let (address, ip_settings) = match (self.claim, reply.ip_settings()) {
            (Some((address, _)), _) => (address, None),
            (None, Some(ip_settings)) => (ip_settings.address, Some(ip_settings)),
            (None, None) => return self.fail(Failure::NoMask { server, address: reply.address }),
        };
        let length = Duration::from_secs(seconds.into());
        let timer = |code, before| {
            let time = Duration::from_secs(reply.seconds(code)?.into());
            (!time.is_zero() && time < before).then_some(time)
        };
        let rebind = timer(OptionCode::Rebinding, length).unwrap_or(length * 7 / 8);
        let renew = timer(OptionCode::Renewal, rebind).unwrap_or(rebind.min(length / 2));
        // The answer to a renewal has not passed the relay, and need not repeat the routes.
        let known_next_hop = match self.claim {
            Some((_, LeaseState::Held(held))) if held.via != held.server => Some(held.via),
            _ => None,
        };
        let lease = Lease {
            server,
            via: reply.next_hop(server, address).or(known_next_hop).unwrap_or(server),
            renew_at: self.xid_sent + renew,
            rebind_at: self.xid_sent + rebind,
            expires_at: self.xid_sent + length,
        };
        let ack = Ack { address, lease, ip_settings };
        vec![if matches!(self.claim, None | Some((_, LeaseState::Lost))) {
            Action::Verify(ack)
        } else {
            self.accept(ack)
        }]
    }

    fn on_refusal(&mut self, now: Duration, reply: &Reply) -> Vec<Action> {
        if let Some((_, LeaseState::Held(_) | LeaseState::Adopted)) = self.claim {
            return vec![self.lose(LossReason::Refused, now)];
        }
        if let Phase::Requesting { address, server } = self.phase {
            self.last_failure = Some(Failure::Refused { server, address, explanation: reply.explanation() });
        }
        self.restart(now);
        Vec::new()
    }

    fn bind(&mut self, address: Ipv4Net, lease: Lease) {
        self.claim = Some((address, LeaseState::Held(lease)));
        (self.limit, self.restarts) = (lease.expires_at, 0);
        self.enter(Phase::Bound, Duration::MAX);
    }

    fn lose(&mut self, loss: LossReason, now: Duration) -> Action {
        self.claim = self.claim.map(|(address, _)| (address, LeaseState::Lost));
        self.limit = Duration::MAX;
        self.restart(now);
        Action::Lost(loss)
    }

    fn fail(&mut self, failure: Failure) -> Vec<Action> {
        let release = self.release().map(Action::Send);
        self.limit = Duration::MAX;
        self.enter(Phase::Stopped, Duration::MAX);
        release.into_iter().chain([Action::Failed(failure)]).collect()
    }

    fn restart(&mut self, now: Duration) {
        let pause = self.pause(FIRST_RESTART, self.restarts);
        self.restarts = self.restarts.saturating_add(1);
        self.enter(Phase::Selecting, now.saturating_add(pause));
    }

    fn enter(&mut self, phase: Phase, first_send: Duration) {
        if matches!(phase, Phase::Renewing | Phase::RebindingEarly) {
            self.trying_since = first_send;
        }
        self.phase_ends = match (phase, self.claim) {
            (Phase::Bound, Some((_, LeaseState::Held(lease)))) => lease.renew_at,
            (Phase::RebindingEarly, Some((_, LeaseState::Held(lease)))) => {
                lease.renew_at.min(first_send.saturating_add(self.timing.reply_timeout))
            }
            (Phase::Renewing, Some((_, LeaseState::Held(lease)))) => lease.rebind_at,
            (Phase::Requesting { .. } | Phase::Rebooting, _) => first_send.saturating_add(self.timing.reply_timeout),
            _ => Duration::MAX,
        };
        (self.phase, self.next_send, self.sent) = (phase, first_send, 0);
    }

    fn send(&mut self, now: Duration) -> Option<Action> {
        let own = self.claim.map(|(address, _)| address.addr());
        let kind = match (self.phase, self.claim) {
            (Phase::Selecting, _) => Kind::Discover { wanted: own },
            (Phase::Requesting { address, server }, _) => Kind::Select { address, server },
            (Phase::Rebooting, _) => Kind::Reboot { address: own? },
            (Phase::Renewing, Some((_, LeaseState::Held(Lease { server, via, .. })))) => {
                Kind::Renew { address: own?, server, via }
            }
            (Phase::Rebinding | Phase::RebindingEarly, _) => Kind::Rebind { address: own? },
            _ => return None,
        };
        // Repeats share an id while an answer to the first may be on its way. A REQUEST keeps that of its OFFER.
        if self.sent == 0 || now >= self.xid_sent.saturating_add(self.timing.reply_timeout) {
            self.xid_sent = now;
            if !matches!(kind, Kind::Select { .. }) {
                self.xid = self.random.u32(..);
            }
        }
        self.next_send = now.saturating_add(self.pause(FIRST_RESEND.min(self.timing.reply_timeout), self.sent));
        self.sent = self.sent.saturating_add(1);
        // A REQUEST repeats its DISCOVER's, so that relays pass both to the same servers (section 3.1).
        if !matches!(kind, Kind::Select { .. }) {
            self.secs = u16::try_from(now.saturating_sub(self.trying_since).as_secs()).unwrap_or(u16::MAX);
        }
        Some(Action::Send(Request { kind, xid: self.xid, secs: self.secs }))
    }

    /// Doubles with each attempt, and is cut by up to a quarter so that pods started together drift apart.
    fn pause(&mut self, first: Duration, attempt: u32) -> Duration {
        let full = first.saturating_mul(2_u32.saturating_pow(attempt)).min(self.timing.longest_pause);
        full - full / 4000 * self.random.u32(..=1000)
    }
}

#[cfg(test)]
mod tests;
