//! What a DHCPv6 client does with each answer (RFC 8415, sections 18.2.9 and 18.2.10).

use std::net::Ipv6Addr;
use std::time::Duration;

use super::{Action, Failure, Offer, Phase, StateMachine};
use crate::client::Protocol;
use crate::client::ipv6::reply::{LeasedAddress, Reply, ReplyKind, Status};
use crate::client::ipv6::request::{Kind, Message, Request};
use crate::lease::{Dhcpv6Server, Grant, Lease, LossReason, Server};

/// So that no server can have a client renew in a loop.
const SHORTEST_TIMER: Duration = Duration::from_secs(1);

impl StateMachine {
    pub(super) fn on_reply(&mut self, now: Duration, reply: &Reply) -> Vec<Action> {
        let asked = match &self.phase {
            Phase::Requesting(offer) | Phase::Declining(offer) => Some(&offer.server),
            Phase::Renewing { .. } => self.server(),
            _ => None,
        };
        let is_from_another = asked.is_some_and(|asked| asked.duid != reply.server.duid);
        if !self.expects_reply() || reply.xid != self.xid || now >= self.limit || is_from_another {
            return Vec::new();
        }
        self.solicit_max = reply.solicit_max.or(self.solicit_max);
        match (&self.phase, reply.kind) {
            (Phase::Soliciting(_), ReplyKind::Advertise) => self.on_advertise(now, reply),
            (_, ReplyKind::Advertise) => {}
            (Phase::Soliciting(_), _) if !reply.rapid_commit || self.claim.is_some() => {}
            (Phase::Declining(_), _) => self.restart(now),
            (Phase::Confirming, _) if reply.has_status(Status::NOT_ON_LINK) => {
                return vec![self.lose(LossReason::Refused, now)];
            }
            (Phase::Confirming, _) if reply.failure.is_none() => self.enter(Phase::Bound, Duration::MAX),
            (Phase::Soliciting(_) | Phase::Requesting(_) | Phase::Renewing { .. } | Phase::Rebinding, _) => {
                return match reply.granted(self.address()) {
                    Some(leased) => self.on_grant(now, reply, leased).into_iter().collect(),
                    None => self.on_refusal(now, reply),
                };
            }
            _ => {}
        }
        Vec::new()
    }

    pub(super) fn request(&mut self, now: Duration, offer: Offer) {
        self.last_failure = Some(Failure::NoReply { server: offer.server.address, address: offer.address });
        self.enter(Phase::Requesting(offer), now);
    }

    pub(super) fn release_of(&mut self, server: &Dhcpv6Server, address: Ipv6Addr) -> Request {
        let (xid, server) = (self.random.u32(..1 << 24), Some(server.duid));
        Request::Dhcp(Message { kind: Kind::Release, xid, elapsed: Duration::ZERO, server, address: Some(address) })
    }

    fn on_advertise(&mut self, now: Duration, reply: &Reply) {
        let Some(LeasedAddress { address, .. }) = reply.granted(self.address()) else {
            return self.note_refusal(reply);
        };
        let offer = Offer { server: reply.server, address, preference: reply.preference };
        if offer.preference == u8::MAX || self.sent > 1 {
            self.request(now, offer);
        } else if !matches!(&self.phase, Phase::Soliciting(Some(best)) if best.preference >= offer.preference) {
            (self.phase, self.phase_ends) = (Phase::Soliciting(Some(offer)), self.next_send);
        }
    }

    fn on_grant(&mut self, now: Duration, reply: &Reply, leased: LeasedAddress) -> Option<Action> {
        let (address, ip_settings) = match &self.claim {
            Some((address, _)) => (*address, None),
            None => {
                let ip_settings = self.heard.as_ref()?.ip_settings(leased.address, &reply.nameservers, &reply.search);
                (ip_settings.address, Some(ip_settings))
            }
        };
        let lifetime = if leased.preferred.is_zero() { leased.valid } else { leased.preferred };
        let timer = |time: Duration, before| (!time.is_zero() && time < before).then_some(time);
        let rebind = timer(reply.rebind, leased.valid).unwrap_or(lifetime * 4 / 5);
        let renew = timer(reply.renew, rebind).unwrap_or(rebind.min(lifetime / 2));
        let lease = Lease {
            server: Server::Dhcpv6(reply.server),
            renew_at: self.last_sent + renew.max(SHORTEST_TIMER),
            rebind_at: self.last_sent + rebind.max(SHORTEST_TIMER),
            expires_at: self.last_sent + leased.valid,
        };
        let grant = Grant { address, lease, ip_settings };
        if self.lease().is_some() {
            return Some(self.accept(grant));
        }
        // After Rapid Commit too, the server now holds an address that a failed ADD must release.
        if matches!(self.phase, Phase::Soliciting(_)) {
            self.request(now, Offer { server: reply.server, address: leased.address, preference: 0 });
        }
        Some(Action::Verify(grant))
    }

    /// A Reply that does not grant the address.
    fn on_refusal(&mut self, now: Duration, reply: &Reply) -> Vec<Action> {
        let (Some(address), Some(_)) = (self.address(), self.lease()) else {
            self.note_refusal(reply);
            if matches!(self.phase, Phase::Requesting(_)) {
                self.restart(now);
            }
            return Vec::new();
        };
        let is_requesting = matches!(self.phase, Phase::Requesting(_));
        // Another pod's ADD prompted the early request, and must not cost this one its address before T1.
        if matches!(self.phase, Phase::Renewing { early: true }) {
            return Vec::new();
        }
        if reply.has_status(Status::NO_BINDING) && !is_requesting {
            self.request(now, Offer { server: reply.server, address, preference: 0 });
            return Vec::new();
        }
        let other = reply.granted(None);
        let is_denied = is_requesting && (other.is_some() || reply.has_status(Status::NO_ADDRESSES));
        // Otherwise an address that the Reply leaves out is unchanged, and the client goes on asking.
        if !(is_denied || reply.withdraws(address) || reply.has_status(Status::NOT_ON_LINK)) {
            return Vec::new();
        }
        // The pod cannot use a replacement, and the server would offer nothing else while it holds one.
        let release = other.map(|other| Action::Send(self.release_of(&reply.server, other.address)));
        [self.lose(LossReason::Refused, now)].into_iter().chain(release).collect()
    }

    fn note_refusal(&mut self, reply: &Reply) {
        let server = reply.server.address;
        self.last_failure = Some(match reply.failure.clone() {
            Some(Status { code: Status::NO_ADDRESSES, explanation }) => Failure::NoAddress { server, explanation },
            Some(Status { code, explanation }) => Failure::Refused { server, code, explanation },
            None => Failure::NoAddress { server, explanation: String::new() },
        });
    }
}
