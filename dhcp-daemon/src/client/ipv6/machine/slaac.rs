//! An address that is formed in an advertised prefix (RFC 4862, section 5.5.3).
//!
//! A host hears every advertisement. A lease at rest has no socket, so it asks the routers from time to time instead.

use std::net::Ipv6Addr;
use std::time::Duration;

use super::{Action, Phase, StateMachine};
use crate::client::Protocol;
use crate::client::ipv6::advertisement::{Advertisement, Prefix};
use crate::lease::{Grant, Lease, Server};

/// Also how long a change of prefix may go unnoticed.
const LONGEST_REFRESH: Duration = Duration::from_secs(300);
/// `RTR_SOLICITATION_INTERVAL`.
const SHORTEST_REFRESH: Duration = Duration::from_secs(4);
/// After an answer that lacks the prefix: for another router's, or the rest of this one's, and for one more attempt.
const PREFIX_WAIT: Duration = Duration::from_secs(4);
/// An advertisement, which anybody can send, cuts an address's life no shorter than this.
const PROTECTED_LIFETIME: Duration = Duration::from_secs(2 * 60 * 60);

impl StateMachine {
    /// The address that the routers' prefixes give. For a lost one, only its own prefix will do.
    pub(super) fn autoconfigure(&mut self, now: Duration) -> Option<Grant> {
        let heard = self.heard.as_deref()?;
        let (prefix, address, ip_settings) = match &self.claim {
            Some((address, _)) => {
                (self.own_prefix(heard).filter(|prefix| !prefix.preferred.is_zero())?, *address, None)
            }
            None => {
                let prefix = heard.slaac_prefix()?;
                let address = Ipv6Addr::from(prefix.net.addr().to_bits() | u128::from(self.identifier?));
                let ip_settings = heard.ip_settings(address, &[], &[]);
                (prefix, ip_settings.address, Some(ip_settings))
            }
        };
        Some(Grant { address, lease: self.lease_in(&prefix, now), ip_settings })
    }

    pub(super) fn refresh(&mut self, now: Duration, advertisement: &Advertisement) -> Vec<Action> {
        let Some(address) = self.claim.map(|(address, _)| address) else { return Vec::new() };
        match self.own_prefix(advertisement) {
            Some(prefix) if prefix.preferred.is_zero() => self.go_stale(now, Some(&prefix)).into_iter().collect(),
            Some(prefix) => {
                let lease = self.lease_in(&prefix, now);
                vec![self.accept(Grant { address, lease, ip_settings: None })]
            }
            None => {
                let is_own_router =
                    self.lease().is_some_and(|lease| lease.server == Server::Router(advertisement.router));
                let is_first = self.phase == Phase::Refreshing { heard_other: false };
                if is_first && (is_own_router || advertisement.slaac_prefix().is_some()) {
                    (self.phase, self.phase_ends) = (Phase::Refreshing { heard_other: true }, now + PREFIX_WAIT);
                }
                Vec::new()
            }
        }
    }

    /// The routers have `deprecated` the prefix, or no longer name it. They do answer, so there is no hurry to ask again.
    pub(super) fn go_stale(&mut self, now: Duration, deprecated: Option<&Prefix>) -> Option<Action> {
        let (address, held) = (self.claim?.0, *self.lease()?);
        let expires_at = deprecated.map_or(held.expires_at, |prefix| self.expiry(prefix, now));
        let renew_at = now + self.refresh_interval(expires_at.saturating_sub(now));
        let lease = Lease { renew_at, rebind_at: held.rebind_at.min(now), expires_at, ..held };
        self.bind(address, lease);
        Some(Action::Stale(lease))
    }

    fn own_prefix(&self, advertisement: &Advertisement) -> Option<Prefix> {
        let address = self.address()?;
        advertisement.prefixes.iter().find(|prefix| prefix.autonomous && prefix.net.contains(&address)).copied()
    }

    fn lease_in(&mut self, prefix: &Prefix, now: Duration) -> Lease {
        Lease {
            server: Server::Router(prefix.router),
            renew_at: now + self.refresh_interval(prefix.preferred),
            rebind_at: now + prefix.preferred,
            expires_at: self.expiry(prefix, now),
        }
    }

    fn expiry(&self, prefix: &Prefix, now: Duration) -> Duration {
        let remaining = self.lease().map_or(Duration::ZERO, |lease| lease.expires_at.saturating_sub(now));
        now + prefix.valid.max(remaining.min(PROTECTED_LIFETIME))
    }

    /// Pods that started together should not ask together for ever.
    fn refresh_interval(&mut self, lifetime: Duration) -> Duration {
        (lifetime / 2).min(LONGEST_REFRESH).mul_f32(1.0 - self.random.f32() / 4.0).max(SHORTEST_REFRESH)
    }
}
