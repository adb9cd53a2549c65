//! What a lease does next (RFC 2131, section 4.4).

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use braid_cni::{Code, Mac};
use braid_netconf::dhcp::Family;
use dhcproto::v4::OptionCode;
use ipnet::{IpNet, Ipv4Net};

use super::frame::dhcp_payload;
use super::reply::{Reply, ReplyKind};
use super::request::{Kind, Request};
use crate::client::{self, Client, FIRST_RESEND, FIRST_RESTART, Frame, Protocol, Timing};
use crate::lease::{Grant, IpSettings, Lease, LeaseState, LossReason, Server};

/// For a server that has never named a lease time.
const DEFAULT_LEASE_SECONDS: u32 = 3600;

type Action = client::Action<Request, Failure>;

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

impl client::Failure for Failure {
    fn advice(&self, mac: &str, limit: Duration) -> (Code, String) {
        match self {
            Self::NoOffer { .. } => (
                Code::TRY_AGAIN,
                format!(" from {mac} in {limit:?}; check that a server or relay with a free address is on that link"),
            ),
            Self::NoAck { .. } | Self::Refused { .. } => (Code::TRY_AGAIN, "; see the server's log".to_owned()),
            Self::InUse { .. } | Self::Answered { .. } => {
                (Code::TRY_AGAIN, "; check the server's leases and reservations".to_owned())
            }
            Self::BadLeaseTime { .. } => (Code::OTHER, "; correct the server's configuration".to_owned()),
            Self::NoMask { .. } => (Code::OTHER, "; add \"subnet-mask\" to ipam.request".to_owned()),
        }
    }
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

impl Protocol for StateMachine {
    const FAMILY: Family = Family::Ipv4;
    type Request = Request;
    type Failure = Failure;

    fn acquire(timing: Timing, seed: u64, now: Duration) -> Self {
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

    fn resume(timing: Timing, seed: u64, now: Duration, settings: &IpSettings, state: LeaseState) -> Option<Self> {
        let IpNet::V4(address) = settings.address else { return None };
        let mut machine =
            Self { claim: Some((address, state)), limit: Duration::MAX, ..Self::acquire(timing, seed, now) };
        match state {
            LeaseState::Held(_) if machine.server().is_none() => return None,
            LeaseState::Held(lease) if now < lease.expires_at => machine.bind(address, lease),
            // It ran out with nobody watching. The address is most likely still free, so ask before cutting it off.
            LeaseState::Held(_) => {
                machine.enter(Phase::Rebooting, now);
                machine.limit = machine.phase_ends;
            }
            LeaseState::Adopted => machine.enter(Phase::Rebooting, now),
            LeaseState::Lost => {}
        }
        Some(machine)
    }

    fn deadline(&self) -> Duration {
        self.next_send.min(self.phase_ends).min(self.limit)
    }

    fn expects_reply(&self) -> bool {
        self.sent > 0
    }

    /// Whether the address is still in use although a request to every server has gone unanswered. Reaching T2 is not
    /// enough: where unicast does not get through, every lease is extended by rebinding, and none is in danger.
    fn is_expiring(&self) -> bool {
        match self.claim {
            Some((_, LeaseState::Held(_))) => self.phase == Phase::Rebinding && self.sent > 1,
            Some((_, LeaseState::Adopted)) => self.phase == Phase::Selecting && self.sent > 1,
            _ => false,
        }
    }

    fn on_time(&mut self, now: Duration) -> Vec<Action> {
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

    fn on_frame(&mut self, now: Duration, frame: Frame<'_>, client: Client<'_>) -> Option<(&'static str, Vec<Action>)> {
        let payload = dhcp_payload(frame.bytes, frame.checksum)?;
        let reply = Reply::parse(payload, client.sender.mac, &client.profile.client_id)?;
        let name = match reply.kind {
            ReplyKind::Offer => "offer",
            ReplyKind::Ack => "ack",
            ReplyKind::Nak => "nak",
        };
        Some((name, self.on_reply(now, &reply)))
    }

    fn accept(&mut self, grant: Grant) -> Action {
        if let IpNet::V4(address) = grant.address {
            self.bind(address, grant.lease);
        }
        grant.into()
    }

    /// The RFC suggests a pause of 10 s, against loops. A pod is waiting, so the pause is that after a NAK, which doubles.
    fn decline(&mut self, now: Duration, grant: &Grant, host: Option<Mac>) -> Vec<Action> {
        let (IpAddr::V4(address), Server::Dhcpv4 { address: server, .. }) = (grant.address.addr(), grant.lease.server)
        else {
            return Vec::new();
        };
        self.last_failure =
            Some(host.map_or(Failure::InUse { server, address }, |host| Failure::Answered { server, address, host }));
        self.restart(now);
        vec![Action::Send(Request { kind: Kind::Decline { address, server }, xid: self.xid, secs: 0 })]
    }

    /// The request is broadcast, because dnsmasq answers a unicast one for a lease that it does not know with a NAK.
    fn extend_early(&mut self, now: Duration) -> Vec<Action> {
        if self.phase != Phase::Bound || now >= self.phase_ends {
            return Vec::new();
        }
        self.enter(Phase::RebindingEarly, now);
        let request = self.send(now);
        self.next_send = Duration::MAX;
        request.into_iter().collect()
    }

    fn on_link_return(&mut self, now: Duration) {
        if self.expects_reply() {
            self.next_send = now;
        }
    }

    fn release(&mut self) -> Option<Request> {
        let xid = self.random.u32(..);
        if let Phase::Requesting { address, server } = self.phase {
            return Some(Request { kind: Kind::Release { address, server, via: None }, xid, secs: 0 });
        }
        let ((address, _), (server, via)) = self.claim.zip(self.server())?;
        Some(Request { kind: Kind::Release { address: address.addr(), server, via: Some(via) }, xid, secs: 0 })
    }
}

impl StateMachine {
    /// The server of the lease that is held, and the neighbour through which it is reached.
    fn server(&self) -> Option<(Ipv4Addr, Ipv4Addr)> {
        match self.claim? {
            (_, LeaseState::Held(Lease { server: Server::Dhcpv4 { address, via }, .. })) => Some((address, via)),
            _ => None,
        }
    }

    fn on_reply(&mut self, now: Duration, reply: &Reply) -> Vec<Action> {
        if !self.expects_reply() || reply.xid != self.xid || now >= self.limit {
            return Vec::new();
        }
        let asked = match (self.phase, self.claim) {
            (Phase::Selecting, _) => return self.on_offer(now, reply),
            (Phase::Requesting { server, .. }, _) => Some(server),
            (Phase::Renewing, _) => self.server().map(|(server, _)| server),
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
            (None, Some(ip_settings @ IpSettings { address: IpNet::V4(address), .. })) => (address, Some(ip_settings)),
            (None, _) => return self.fail(Failure::NoMask { server, address: reply.address }),
        };
        let length = Duration::from_secs(seconds.into());
        let timer = |code, before| {
            let time = Duration::from_secs(reply.seconds(code)?.into());
            (!time.is_zero() && time < before).then_some(time)
        };
        let rebind = timer(OptionCode::Rebinding, length).unwrap_or(length * 7 / 8);
        let renew = timer(OptionCode::Renewal, rebind).unwrap_or(rebind.min(length / 2));
        // The answer to a renewal has not passed the relay, and need not repeat the routes.
        let known_next_hop = self.server().filter(|(server, via)| via != server).map(|(_, via)| via);
        let via = reply.next_hop(server, address).or(known_next_hop).unwrap_or(server);
        let lease = Lease {
            server: Server::Dhcpv4 { address: server, via },
            renew_at: self.xid_sent + renew,
            rebind_at: self.xid_sent + rebind,
            expires_at: self.xid_sent + length,
        };
        let grant = Grant { address: address.into(), lease, ip_settings };
        vec![if matches!(self.claim, None | Some((_, LeaseState::Lost))) {
            Action::Verify(grant)
        } else {
            self.accept(grant)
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
        let pause = self.timing.pause(&mut self.random, FIRST_RESTART, self.restarts);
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
            (Phase::Renewing, _) => {
                self.server().and_then(|(server, via)| Some(Kind::Renew { address: own?, server, via }))?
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
        self.next_send = now.saturating_add(self.timing.pause(
            &mut self.random,
            FIRST_RESEND.min(self.timing.reply_timeout),
            self.sent,
        ));
        self.sent = self.sent.saturating_add(1);
        // A REQUEST repeats its DISCOVER's, so that relays pass both to the same servers (section 3.1).
        if !matches!(kind, Kind::Select { .. }) {
            self.secs = u16::try_from(now.saturating_sub(self.trying_since).as_secs()).unwrap_or(u16::MAX);
        }
        Some(Action::Send(Request { kind, xid: self.xid, secs: self.secs }))
    }
}

#[cfg(test)]
mod tests;
