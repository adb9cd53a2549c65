//! Limits how many addresses this node declines for hosts that answer a probe.
//!
//! A server sets a declined address aside, Kea for a day, and the kubelet repeats a failed ADD for ever. So a host that
//! answers for the whole pool, and is not recognised as a proxy, would otherwise empty it.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use braid_cni::Mac;

const PERIOD: Duration = Duration::from_secs(24 * 60 * 60);
const PER_HOST: usize = 4;
/// For a host that answers from many MACs.
const PER_NETWORK: usize = 32;

struct Decline {
    at: Duration,
    network: String,
    host: Mac,
}

#[derive(Default)]
pub(super) struct DeclineLimit(Mutex<Vec<Decline>>);

impl DeclineLimit {
    /// Counts a DECLINE for an address that `host` has, unless that would be one too many.
    pub(super) fn allow(&self, now: Duration, network: &str, host: &Mac) -> bool {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        recent.retain(|decline| now < decline.at + PERIOD);
        let on_network = || recent.iter().filter(|decline| decline.network == network);
        let is_allowed = on_network().count() < PER_NETWORK
            && on_network().filter(|decline| decline.host == *host).count() < PER_HOST;
        if is_allowed {
            recent.push(Decline { at: now, network: network.to_owned(), host: host.clone() });
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_host_and_one_network_each_get_their_share_for_a_day() {
        let limit = DeclineLimit::default();
        let allow = |now, network, host| limit.allow(now, network, &vec![2, 0, 0, 0, 0, host].into());
        assert_eq!((0..100).filter(|_| allow(Duration::ZERO, "lan", 0)).count(), PER_HOST);
        assert_eq!((1..100).filter(|host| allow(Duration::ZERO, "lan", *host)).count(), PER_NETWORK - PER_HOST);
        assert!(allow(Duration::ZERO, "other", 0));
        assert!(!allow(PERIOD / 2, "lan", 0) && allow(PERIOD, "lan", 0));
    }
}
