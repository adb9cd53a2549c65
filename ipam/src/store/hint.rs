//! What `braid-controller` publishes, in Leases: its promise to mirror, and a hint for each pool.

use std::fmt::Write;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

use super::digests::DigestSet;
use super::ownership::{annotation, digest};
use crate::address_set::{AddressSet, number};
use crate::names::PoolId;

/// The name of the Lease by which the controller is elected.
pub const CONTROLLER_LEASE: &str = "braid-controller";
/// Its annotation with the time at which the controller last promised to mirror.
pub const MIRRORING: &str = "whereabouts.braid/mirroring";
/// Its annotation that says why the controller makes no such promise.
pub const REASON: &str = "whereabouts.braid/reason";
/// Its annotation with the number of reservations.
pub const RESERVATIONS: &str = "whereabouts.braid/reservations";
/// The label of a hint's Lease, and its annotation with the [`Hint`] as JSON.
pub const HINT: &str = "whereabouts.braid/hint";
/// How the name of such a Lease begins.
pub const HINT_PREFIX: &str = "braid-hint-";
/// How long a promise lasts.
pub const PROMISE_LIFETIME: Duration = Duration::from_secs(25);
/// How long a pool counts as contended after the controller has last seen that.
pub const CONTENTION_LIFETIME: Duration = Duration::from_secs(3);

/// What the controller's Lease says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ControllerStatus {
    /// When the leader last renewed the Lease, if there is a leader.
    pub renewed: Option<Timestamp>,
    /// When it last promised to mirror.
    pub promised: Option<Timestamp>,
    pub reason: Option<String>,
    pub reservations: Option<u64>,
}

impl ControllerStatus {
    pub fn of(lease: &Lease) -> Self {
        let spec =
            lease.spec.as_ref().filter(|spec| spec.holder_identity.as_ref().is_some_and(|name| !name.is_empty()));
        Self {
            renewed: spec.and_then(|spec| spec.renew_time.as_ref()).map(|time| time.0),
            promised: annotation(&lease.metadata, MIRRORING).and_then(|time| time.parse().ok()),
            reason: annotation(&lease.metadata, REASON).cloned(),
            reservations: annotation(&lease.metadata, RESERVATIONS).and_then(|count| count.parse().ok()),
        }
    }

    /// Whether a leader keeps the hints current.
    pub fn is_alive(&self) -> bool {
        self.renewed.is_some_and(is_fresh)
    }

    /// Whether a node may leave the pools that are [mirrored](Hint::mirrored) to the controller.
    pub fn is_mirroring(&self) -> bool {
        self.promised.is_some_and(is_fresh)
    }
}

/// A time in the future is no fresher, so that a clock that is wrong cannot make a promise last more than twice as long.
fn is_fresh(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time).unsigned_abs() < PROMISE_LIFETIME
}

/// The controller's summary of one pool. It is stored: keys may be added, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hint {
    /// The IPPool's name.
    pub pool: String,
    /// Whether every entry that holds an address has a reservation, so that a node need not read the pool.
    pub mirrored: bool,
    /// Whether the IPPool would be too large to store, and is no longer written.
    pub too_large: bool,
    /// For an operator: why the pool is not mirrored, or is too large.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub condition: String,
    /// How many of the subnet's addresses are reserved.
    pub held: u64,
    /// For the nodes' gauges: the size and the use of the fullest range, as the networks are defined now. They are text,
    /// since a range can have more addresses than a JSON number holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<[String; 2]>,
    /// Runs of free addresses, from the subnet's first on: a number to skip, a number that are free, and so on.
    pub free: String,
    /// Whether `free` has every free address of the pool's ranges.
    pub complete: bool,
    /// When several nodes were last claiming at once. For a moment after that, the lowest address is a poor choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contended: Option<Timestamp>,
    /// The pods, by name, whose addresses a later pod of the same name inherits.
    pub inheritable: DigestSet,
    /// Present if the subnet has reservations under another `network_name`: the networks that are known to have left
    /// none of them behind. A node looks for itself on behalf of any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separate_networks: Option<Vec<String>>,
}

impl Hint {
    /// The name of the pool's Lease.
    pub fn lease_name(pool: &PoolId) -> String {
        format!("{HINT_PREFIX}{}", digest(&pool.name()))
    }

    pub fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(annotation(&lease.metadata, HINT)?).ok()
    }

    pub fn is_contended(&self) -> bool {
        self.contended.is_some_and(|time| Timestamp::now().duration_since(time).unsigned_abs() < CONTENTION_LIFETIME)
    }

    /// The text of [`Hint::free`] for these addresses of `subnet`.
    pub fn encode_free(subnet: IpNet, free: &AddressSet) -> String {
        let (mut text, mut next) = (String::new(), number(subnet.network()));
        for (first, last) in free.runs() {
            let _ = write!(text, "{} {} ", first - next, last - first + 1); // writing to a string cannot fail
            next = last.saturating_add(1);
        }
        text.trim_end().to_owned()
    }

    /// Every address that the hint does not call free. It may be anybody's text, so it is read as far as it makes sense.
    pub fn not_free(&self, subnet: IpNet) -> AddressSet {
        let (mut taken, mut next) = (AddressSet::default(), number(subnet.network()));
        taken.insert_run(0, u128::MAX);
        let mut lengths = self.free.split(' ').map_while(|text| text.parse::<u128>().ok());
        while let Some((skip, length)) = lengths.next().zip(lengths.next().filter(|length| *length > 0)) {
            let first = next.saturating_add(skip);
            next = first.saturating_add(length);
            taken.remove_run(first, first.max(next - 1));
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Range;

    #[test]
    fn the_first_stored_form_of_a_hint_gives_its_free_addresses_and_is_written_the_same() {
        let stored = r#"{"pool":"10.0.0.0-24","mirrored":true,"tooLarge":false,"held":251,"free":"2 1 250 2","complete":true,"inheritable":"KWIwwA=="}"#;
        let (hint, subnet): (Hint, IpNet) = (serde_json::from_str(stored).unwrap(), "10.0.0.0/24".parse().unwrap());
        let (range, taken) = (Range::whole(subnet).unwrap(), hint.not_free(subnet));
        assert_eq!(range.free(&[&taken], 9), [2, 253, 254].map(|last| std::net::IpAddr::from([10, 0, 0, last])));
        assert_eq!(Hint::encode_free(subnet, &range.free_runs(&[&taken]).collect()), hint.free);
        assert_eq!(serde_json::to_string(&hint).unwrap(), stored);
    }

    #[test]
    fn a_promise_from_too_far_in_the_past_or_the_future_does_not_count() {
        let promised = |seconds| Some(Timestamp::now() + jiff::SignedDuration::from_secs(seconds));
        let counts = |seconds| ControllerStatus { promised: promised(seconds), ..Default::default() }.is_mirroring();
        assert_eq!([-26, -5, 5, 3600].map(counts), [false, true, true, false]);
    }
}
