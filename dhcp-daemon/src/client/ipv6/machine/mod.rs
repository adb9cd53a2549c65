//! What an IPv6 lease does next: the timers and the choice of protocol. `slaac` and `dhcp` act on what is heard.

mod dhcp;
mod slaac;

use std::net::Ipv6Addr;
use std::time::Duration;

use braid_cni::{Code, Mac};
use braid_netconf::dhcp::Family;
use ipnet::IpNet;

use super::advertisement::Advertisement;
use super::reply::{Reply, ReplyKind};
use super::request::{Kind, Message, Request};
use crate::client::{self, Client, FIRST_RESEND, FIRST_RESTART, Frame, Protocol, Timing};
use crate::lease::{Dhcpv6Server, Grant, IpSettings, Lease, LeaseState, LossReason, Server};

/// A router may hold its answer for 0.5 s (RFC 4861, section 6.2.6).
const OTHER_ROUTERS_WAIT: Duration = Duration::from_millis(600);
/// `REN_TIMEOUT` and `REB_TIMEOUT`.
const FIRST_RENEWAL_RESEND: Duration = Duration::from_secs(10);
/// `CNF_MAX_RD`.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);
/// Time for a Decline to be sent twice. A pod is waiting, so it is not the RFC's four times.
const DECLINE_TIMEOUT: Duration = Duration::from_millis(1500);

type Action = client::Action<Request, Failure>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("no IPv6 router answered {solicitations} solicitations")]
    NoRouter { solicitations: u32 },
    #[error("IPv6 router {router} advertises neither DHCPv6 (flag M) nor a /64 prefix for SLAAC (flag A)")]
    NoPrefix { router: Ipv6Addr },
    #[error("IPv6 router {router} answered too late")]
    LateRouter { router: Ipv6Addr },
    #[error("no DHCPv6 server answered {solicits} Solicits")]
    NoServer { solicits: u32 },
    #[error("DHCPv6 server {server} has no free address ({explanation:?})")]
    NoAddress { server: Ipv6Addr, explanation: String },
    #[error("DHCPv6 server {server} offered {address} but did not answer the Request")]
    NoReply { server: Ipv6Addr, address: Ipv6Addr },
    #[error("DHCPv6 server {server} refused with status {code} ({explanation:?})")]
    Refused { server: Ipv6Addr, code: u16, explanation: String },
    #[error("the network gave {address}, which {holder} has")]
    InUse { address: Ipv6Addr, holder: String },
}

impl client::Failure for Failure {
    fn advice(&self, mac: &str, limit: Duration) -> (Code, String) {
        let advice = match self {
            Self::NoRouter { .. } => {
                format!(" from {mac} in {limit:?}; check that a router advertises on that link, which DHCPv6 needs too")
            }
            Self::NoServer { .. } => format!(
                " from {mac} in {limit:?}; the router's flag M points to one, so check that a server or relay is on that link"
            ),
            Self::LateRouter { .. } => format!(" for a limit of {limit:?}; check that it answers solicitations"),
            Self::NoPrefix { .. } => "; correct the router's configuration".to_owned(),
            Self::NoAddress { .. } => "; check its pool".to_owned(),
            Self::NoReply { .. } | Self::Refused { .. } => "; see the server's log".to_owned(),
            Self::InUse { .. } => "; check the server's leases, and for hosts with the same MAC".to_owned(),
        };
        (Code::TRY_AGAIN, advice)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Asking routers which protocol to use.
    Discovering,
    Bound,
    /// Asking routers whether the prefix of a SLAAC address still holds.
    Refreshing {
        /// A router has answered with another prefix.
        heard_other: bool,
    },
    /// With the best offer of the first wait.
    Soliciting(Option<Offer>),
    Requesting(Offer),
    Renewing {
        /// Before T1, so that only a grant counts.
        early: bool,
    },
    Rebinding,
    Confirming,
    Declining(Offer),
    Stopped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Offer {
    server: Dhcpv6Server,
    address: Ipv6Addr,
    preference: u8,
}

#[derive(Debug)]
pub(crate) struct StateMachine {
    timing: Timing,
    random: fastrand::Rng,
    /// `None` until the first grant is accepted.
    claim: Option<(IpNet, LeaseState)>,
    /// Whether that was from SLAAC. A lost address comes back only by the protocol that gave it.
    autoconfigured: bool,
    /// What routers have said while there is no lease.
    heard: Option<Box<Advertisement>>,
    /// The low half of a SLAAC address: that of the link-local address, until it proves to be taken.
    identifier: Option<u64>,
    /// When the acquisition fails or the held address must go.
    limit: Duration,
    phase: Phase,
    phase_ends: Duration,
    next_send: Duration,
    /// Messages sent in this phase.
    sent: u32,
    /// Fresh starts since the last grant.
    restarts: u32,
    xid: u32,
    /// A lease counts from the message that asked for it, so that it does not end later here than on the server.
    last_sent: Duration,
    /// When this phase's first message was sent.
    trying_since: Duration,
    solicit_max: Option<Duration>,
    last_failure: Option<Failure>,
}

impl Protocol for StateMachine {
    const FAMILY: Family = Family::Ipv6;
    type Request = Request;
    type Failure = Failure;

    fn acquire(timing: Timing, seed: u64, now: Duration) -> Self {
        Self {
            timing,
            random: fastrand::Rng::with_seed(seed),
            claim: None,
            autoconfigured: false,
            heard: None,
            identifier: None,
            limit: now.saturating_add(timing.acquisition_timeout),
            phase: Phase::Discovering,
            phase_ends: Duration::MAX,
            next_send: now,
            sent: 0,
            restarts: 0,
            xid: 0,
            last_sent: now,
            trying_since: now,
            solicit_max: None,
            last_failure: None,
        }
    }

    fn resume(timing: Timing, seed: u64, now: Duration, settings: &IpSettings, state: LeaseState) -> Option<Self> {
        let (claim, autoconfigured) = (Some((settings.address, state)), settings.autoconfigured);
        let mut machine = Self { claim, autoconfigured, limit: Duration::MAX, ..Self::acquire(timing, seed, now) };
        match state {
            LeaseState::Held(lease) => {
                machine.bind(settings.address, lease);
                // It ran out with nobody watching. The address is most likely still free, so ask before cutting it off.
                if now >= lease.expires_at {
                    machine.limit = now.saturating_add(timing.reply_timeout);
                }
            }
            LeaseState::Lost => machine.restart(now),
            LeaseState::Adopted => return None,
        }
        machine.address().map(|_| machine)
    }

    fn deadline(&self) -> Duration {
        self.next_send.min(self.phase_ends).min(self.limit)
    }

    fn expects_reply(&self) -> bool {
        self.sent > 0
    }

    fn is_expiring(&self) -> bool {
        match (&self.phase, self.lease()) {
            (Phase::Rebinding, _) => self.sent > 1,
            (Phase::Refreshing { .. }, Some(lease)) => self.sent > 1 && self.last_sent >= lease.rebind_at,
            _ => false,
        }
    }

    fn on_time(&mut self, now: Duration) -> Vec<Action> {
        let mut actions = Vec::new();
        if now >= self.limit {
            if self.claim.is_none() {
                return self.fail();
            }
            actions.push(self.lose(LossReason::Expired, now));
        }
        while now >= self.phase_ends {
            actions.extend(self.end_phase(now));
        }
        if now >= self.next_send {
            actions.extend(self.send(now));
        }
        actions
    }

    fn on_frame(&mut self, now: Duration, frame: Frame<'_>, client: Client<'_>) -> Option<(&'static str, Vec<Action>)> {
        if let Some(advertisement) = Advertisement::parse(frame.bytes) {
            self.identifier.get_or_insert(client.sender.link_local?.to_bits() as u64);
            return Some(("router-advertisement", self.on_advertisement(now, advertisement)));
        }
        let reply = Reply::from_frame(frame, &client.profile.client_id)?;
        Some((if reply.kind == ReplyKind::Advertise { "advertise" } else { "reply" }, self.on_reply(now, &reply)))
    }

    fn accept(&mut self, grant: Grant) -> Action {
        self.bind(grant.address, grant.lease);
        grant.into()
    }

    fn decline(&mut self, now: Duration, grant: &Grant, host: Option<Mac>) -> Vec<Action> {
        let IpNet::V6(address) = grant.address else { return Vec::new() };
        let holder = host.map_or_else(|| "another pod on this node".to_owned(), |host| host.to_string());
        self.last_failure = Some(Failure::InUse { address: address.addr(), holder });
        if let Server::Dhcpv6(server) = grant.lease.server {
            self.enter(Phase::Declining(Offer { server, address: address.addr(), preference: 0 }), now);
            return self.send(now).into_iter().collect();
        }
        // There is nobody to tell. RFC 4862 gives up here, and RFC 7217 tries another identifier.
        self.identifier = Some(self.random.u64(..));
        self.restart(now);
        Vec::new()
    }

    fn extend_early(&mut self, now: Duration) -> Vec<Action> {
        if self.phase != Phase::Bound || now >= self.phase_ends || self.server().is_none() {
            return Vec::new();
        }
        self.enter(Phase::Renewing { early: true }, now);
        self.send(now).into_iter().collect()
    }

    /// The link may lead to another network now.
    fn on_link_return(&mut self, now: Duration) {
        match self.phase {
            Phase::Bound if self.server().is_some() => self.enter(Phase::Confirming, now),
            Phase::Bound => self.enter(Phase::Refreshing { heard_other: false }, now),
            _ if self.expects_reply() => self.next_send = now,
            _ => {}
        }
    }

    fn awaits_rapid_commit(&self) -> bool {
        matches!(self.phase, Phase::Soliciting(_)) && self.expects_reply() && self.claim.is_none()
    }

    fn release(&mut self) -> Option<Request> {
        let (server, address) = match &self.phase {
            Phase::Requesting(offer) => (offer.server, offer.address),
            _ => (*self.server()?, self.address()?),
        };
        Some(self.release_of(&server, address))
    }
}

impl StateMachine {
    fn address(&self) -> Option<Ipv6Addr> {
        if let Some((IpNet::V6(address), _)) = self.claim { Some(address.addr()) } else { None }
    }

    fn lease(&self) -> Option<&Lease> {
        if let Some((_, LeaseState::Held(lease))) = &self.claim { Some(lease) } else { None }
    }

    /// `None` unless a DHCPv6 lease is held.
    fn server(&self) -> Option<&Dhcpv6Server> {
        if let Server::Dhcpv6(server) = &self.lease()?.server { Some(server) } else { None }
    }

    fn on_advertisement(&mut self, now: Duration, advertisement: Advertisement) -> Vec<Action> {
        if !self.expects_reply() || now >= self.limit {
            return Vec::new();
        }
        if matches!(self.phase, Phase::Refreshing { .. }) {
            return self.refresh(now, &advertisement);
        }
        if self.claim.is_some() && self.phase != Phase::Discovering {
            return Vec::new();
        }
        // Also while DHCPv6 runs: the gateway may be another router than the one that points to it.
        match &mut self.heard {
            Some(heard) => heard.merge(advertisement),
            None => self.heard = Some(Box::new(advertisement)),
        }
        let is_complete = |heard: &Advertisement| heard.gateway.is_some() && heard.leads_to_address();
        if self.phase == Phase::Discovering {
            let wait = if self.heard.as_deref().is_some_and(is_complete) { Duration::ZERO } else { OTHER_ROUTERS_WAIT };
            self.phase_ends = self.phase_ends.min(now.saturating_add(wait));
        }
        Vec::new()
    }

    /// Acts on what the routers have said.
    fn choose_protocol(&mut self, now: Duration) -> Option<Action> {
        self.phase_ends = Duration::MAX;
        let heard = self.heard.as_deref()?;
        let (managed, router) = (heard.managed, heard.router);
        if managed && self.claim.is_none() {
            self.last_failure.take_if(|failure| matches!(failure, Failure::NoPrefix { .. }));
            self.enter(Phase::Soliciting(None), now);
            return None;
        }
        let grant = self.autoconfigure(now);
        // Should the address have to wait, the next attempt goes by what the routers say then.
        self.heard = None;
        if grant.is_none() {
            self.last_failure = Some(Failure::NoPrefix { router });
        }
        grant.map(Action::Verify)
    }

    fn end_phase(&mut self, now: Duration) -> Option<Action> {
        match self.phase {
            Phase::Discovering => return self.choose_protocol(now),
            Phase::Bound if self.server().is_none() => self.enter(Phase::Refreshing { heard_other: false }, now),
            Phase::Bound => self.enter(Phase::Renewing { early: false }, now),
            Phase::Refreshing { .. } => return self.go_stale(now, None),
            Phase::Soliciting(Some(offer)) => self.request(now, offer),
            Phase::Renewing { early: true } | Phase::Confirming => self.enter(Phase::Bound, Duration::MAX),
            Phase::Renewing { early: false } => self.enter(Phase::Rebinding, now),
            Phase::Requesting(_) if self.lease().is_some() => self.enter(Phase::Rebinding, now),
            _ => self.restart(now),
        }
        None
    }

    fn bind(&mut self, address: IpNet, lease: Lease) {
        (self.limit, self.restarts, self.heard) = (lease.expires_at, 0, None);
        self.claim = Some((address, LeaseState::Held(lease)));
        self.autoconfigured = matches!(lease.server, Server::Router(_));
        self.enter(Phase::Bound, Duration::MAX);
    }

    fn lose(&mut self, loss: LossReason, now: Duration) -> Action {
        self.claim = self.claim.map(|(address, _)| (address, LeaseState::Lost));
        self.limit = Duration::MAX;
        self.restart(now);
        Action::Lost(loss)
    }

    fn fail(&mut self) -> Vec<Action> {
        let failure = self.last_failure.take().unwrap_or(match (&self.phase, self.heard.as_deref()) {
            (Phase::Discovering, None) => Failure::NoRouter { solicitations: self.sent },
            (Phase::Discovering, Some(heard)) if heard.leads_to_address() => {
                Failure::LateRouter { router: heard.router }
            }
            (Phase::Discovering, Some(heard)) => Failure::NoPrefix { router: heard.router },
            _ => Failure::NoServer { solicits: self.sent },
        });
        let release = self.release().map(Action::Send);
        self.limit = Duration::MAX;
        self.enter(Phase::Stopped, Duration::MAX);
        release.into_iter().chain([Action::Failed(failure)]).collect()
    }

    /// Starts over, with the routers unless they have pointed to DHCPv6.
    fn restart(&mut self, now: Duration) {
        let pause = self.timing.pause(&mut self.random, FIRST_RESTART, self.restarts);
        self.restarts = self.restarts.saturating_add(1);
        self.heard.take_if(|heard| !heard.managed || self.autoconfigured);
        let is_managed = if self.claim.is_some() { !self.autoconfigured } else { self.heard.is_some() };
        let phase = if is_managed { Phase::Soliciting(None) } else { Phase::Discovering };
        self.enter(phase, now.saturating_add(pause));
    }

    fn enter(&mut self, phase: Phase, first_send: Duration) {
        let after = |time| first_send.saturating_add(time);
        self.phase_ends = match (&phase, self.lease()) {
            (Phase::Bound, Some(lease)) => lease.renew_at,
            (Phase::Renewing { early: true }, Some(lease)) => lease.renew_at.min(after(self.timing.reply_timeout)),
            (Phase::Renewing { early: false }, Some(lease)) => lease.rebind_at,
            (Phase::Confirming, Some(lease)) => lease.renew_at.min(after(CONFIRM_TIMEOUT)),
            (Phase::Requesting(_), _) => after(self.timing.reply_timeout),
            (Phase::Declining(_), _) => after(DECLINE_TIMEOUT),
            _ => Duration::MAX,
        };
        (self.phase, self.next_send, self.sent) = (phase, first_send, 0);
    }

    fn send(&mut self, now: Duration) -> Option<Action> {
        let (own, held_from) = (self.address(), self.server().map(|server| server.duid));
        let to_server = |kind, offer: &Offer| Some((kind, Some(offer.server.duid), Some(offer.address)));
        let dhcp = match &self.phase {
            Phase::Bound | Phase::Stopped => return None,
            Phase::Discovering | Phase::Refreshing { .. } => None,
            Phase::Soliciting(_) => Some((Kind::Solicit, None, own)),
            Phase::Requesting(offer) => to_server(Kind::Request, offer),
            Phase::Declining(offer) => to_server(Kind::Decline, offer),
            Phase::Renewing { .. } => Some((Kind::Renew, held_from, own)),
            Phase::Rebinding => Some((Kind::Rebind, None, own)),
            Phase::Confirming => Some((Kind::Confirm, None, own)),
        };
        if self.sent == 0 {
            (self.xid, self.trying_since) = (self.random.u32(..1 << 24), now);
        }
        self.last_sent = now;
        self.next_send = now.saturating_add(self.resend_pause(now));
        self.sent = self.sent.saturating_add(1);
        let (xid, elapsed) = (self.xid, now.saturating_sub(self.trying_since));
        let message = dhcp.map(|(kind, server, address)| Message { kind, xid, elapsed, server, address });
        Some(Action::Send(message.map_or(Request::RouterSolicitation, Request::Dhcp)))
    }

    fn resend_pause(&mut self, now: Duration) -> Duration {
        let mut timing = self.timing;
        let first = match self.phase {
            // Offers are collected for all of the first wait, which must be longer than a second (section 18.2.1).
            Phase::Soliciting(_) if self.sent == 0 => {
                return (FIRST_RESEND + Duration::from_millis(self.random.u64(1..=100))).min(timing.reply_timeout);
            }
            Phase::Soliciting(_) => {
                timing.longest_pause = self.solicit_max.unwrap_or(timing.longest_pause);
                FIRST_RESEND
            }
            // A short lease would run out before the RFC's first repeat.
            Phase::Renewing { .. } | Phase::Rebinding => {
                (self.limit.saturating_sub(now) / 4).clamp(FIRST_RESEND, FIRST_RENEWAL_RESEND)
            }
            _ => FIRST_RESEND,
        };
        timing.pause(&mut self.random, first.min(timing.reply_timeout), self.sent)
    }
}

#[cfg(test)]
mod tests;
