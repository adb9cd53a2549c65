//! The protocols that get and extend a lease, as functions of plain data: nothing here reads a clock or touches a socket.
//!
//! One thing sets these clients apart from a host's: a pod's address is published once and cannot change. So after
//! losing its lease a client goes on asking for that same address, and takes no other.

pub(crate) mod ipv4;
pub(crate) mod ipv6;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use braid_cni::Code;
use braid_netconf::dhcp::Family;
pub(crate) use braid_probe::frame::Mac;

use crate::lease::{Grant, IpSettings, Lease, LeaseState, LossReason};

/// The RFCs suggest 4 s for DHCPv4 and for routers. A new link often loses its first frame, and a pod is waiting.
const FIRST_RESEND: Duration = Duration::from_secs(1);
/// Servers offer one address to several clients in a burst and refuse all but one, so a prompt retry succeeds.
const FIRST_RESTART: Duration = Duration::from_millis(10);

/// The state machine of one lease.
pub(crate) trait Protocol: Send + Sync + Sized + 'static {
    const FAMILY: Family;
    type Request: Request;
    type Failure: Failure;

    fn acquire(timing: Timing, seed: u64, now: Duration) -> Self;

    /// Carries on where another process stopped. `None` if the lease is not of this protocol.
    fn resume(timing: Timing, seed: u64, now: Duration, settings: &IpSettings, state: LeaseState) -> Option<Self>;

    /// When to call [`Self::on_time`] next.
    fn deadline(&self) -> Duration;

    /// Whether a message is out that may still be answered.
    fn expects_reply(&self) -> bool;

    /// Whether the address is still in use although nobody will extend its lease.
    fn is_expiring(&self) -> bool;

    fn on_time(&mut self, now: Duration) -> Actions<Self>;

    /// If `frame` is a reply to this client: the name of its kind, and what follows from it.
    fn on_frame(
        &mut self,
        now: Duration,
        frame: Frame<'_>,
        client: Client<'_>,
    ) -> Option<(&'static str, Actions<Self>)>;

    /// Starts to use the address.
    fn accept(&mut self, grant: Grant) -> Action<Self::Request, Self::Failure>;

    /// Does without an address that is in use, by `host` or else by a pod on this node, and seeks another.
    fn decline(&mut self, now: Duration, grant: &Grant, host: Option<braid_cni::Mac>) -> Actions<Self>;

    /// Asks once, ahead of time, for the lease to be extended, so that a server that has lost it records it again.
    fn extend_early(&mut self, now: Duration) -> Actions<Self>;

    /// The link went and is back, so the messages in between could not be sent.
    fn on_link_return(&mut self, now: Duration);

    /// Whether a server may have leased an address that only its answer can name.
    fn awaits_rapid_commit(&self) -> bool {
        false
    }

    /// The message that gives up whatever a server may be holding for this client.
    fn release(&mut self) -> Option<Self::Request>;
}

/// A message from the client.
pub(crate) trait Request: Debug + Send + Sync + 'static {
    /// For logs and metrics.
    fn name(&self) -> &'static str;

    fn is_release(&self) -> bool;

    /// The message to send in place of this release if another host has the address.
    fn into_decline(self) -> Self;

    /// The offered address that this message takes up.
    fn selected_address(&self) -> Option<IpAddr>;

    /// The neighbour whose MAC [`Self::frame`] needs.
    fn next_hop(&self) -> Option<Ipv4Addr> {
        None
    }

    fn frame(&self, client: Client<'_>, next_hop: Option<Mac>) -> io::Result<Vec<u8>>;

    /// Whether servers answer it when it ends a lease.
    fn is_acknowledged(&self) -> bool {
        false
    }

    fn is_acknowledged_by(&self, _frame: Frame<'_>, _client: Client<'_>) -> bool {
        false
    }
}

/// Why the first acquisition failed.
pub(crate) trait Failure: std::error::Error + Send + Sync + 'static {
    /// The CNI code, and the rest of the sentence, with the way out. The client at `mac` has tried for `limit`.
    fn advice(&self, mac: &str, limit: Duration) -> (Code, String);
}

pub(crate) type Actions<P> = Vec<Action<<P as Protocol>::Request, <P as Protocol>::Failure>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action<R, F> {
    Send(R),
    /// See whether another interface has the address, and call [`Protocol::accept`] or [`Protocol::decline`].
    Verify(Grant),
    /// The first acquisition succeeded.
    Acquired(IpSettings, Lease),
    /// The first acquisition failed; the machine does nothing more.
    Failed(F),
    /// The address is granted again. If it was lost, it goes back on the interface.
    Extended(Lease),
    /// The network has left the address's prefix. The address stays until this lease ends.
    Stale(Lease),
    /// The address must come off the interface.
    Lost(LossReason),
}

impl<R, F> From<Grant> for Action<R, F> {
    /// What follows from accepting it.
    fn from(Grant { lease, ip_settings, .. }: Grant) -> Self {
        match ip_settings {
            Some(ip_settings) => Self::Acquired(ip_settings, lease),
            None => Self::Extended(lease),
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Timing {
    /// How long an answer to one message is expected.
    pub(crate) reply_timeout: Duration,
    /// The longest pause between two messages.
    pub(crate) longest_pause: Duration,
    /// How long the first acquisition may take.
    pub(crate) acquisition_timeout: Duration,
}

impl Timing {
    /// Doubles with each attempt, and is cut by up to a quarter so that pods started together drift apart.
    fn pause(&self, random: &mut fastrand::Rng, first: Duration, attempt: u32) -> Duration {
        let full = first.saturating_mul(2_u32.saturating_pow(attempt)).min(self.longest_pause);
        full - full / 4000 * random.u32(..=1000)
    }
}

/// How one attachment presents itself to servers, for the whole life of its lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ClientProfile {
    /// Option 61, with its type byte if it has one, or the DUID.
    pub(crate) client_id: Vec<u8>,
    /// The other options to send, by code.
    pub(crate) options: BTreeMap<u8, Vec<u8>>,
    /// The id is meant to pass to the pod's next sandbox, and the lease with it, so no release is sent.
    pub(crate) outlives_sandbox: bool,
}

/// How the client appears on the link. No frame may tell a neighbour that an address is where it is not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sender {
    pub(crate) mac: Mac,
    /// The leased address, while it is on the link.
    pub(crate) address: Option<IpAddr>,
    /// The source of IPv6 messages. An IPv4 client has none.
    pub(crate) link_local: Option<Ipv6Addr>,
    /// DHCPv4 servers are asked to broadcast their replies.
    pub(crate) broadcast: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Client<'a> {
    pub(crate) profile: &'a ClientProfile,
    pub(crate) sender: Sender,
}

/// An Ethernet frame that has arrived.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) checksum: Checksum,
}

/// What the kernel knows of a received frame's UDP checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checksum {
    Unverified,
    /// A device has verified it, or it is left for a device to finish, as on a frame that has crossed only veths.
    Offloaded,
}

fn distinct<T: Clone + Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.into_iter().filter(|item| seen.insert(item.clone())).collect()
}

/// These names end up in resolv.conf, where a space or a line break would be syntax.
fn domain_name(text: &str) -> Option<String> {
    let name = text.trim_end_matches('.');
    let clean = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (clean && (1..=253).contains(&name.len())).then(|| name.to_owned())
}

/// A server's own words, cut short and without control characters.
fn printable(text: &[u8]) -> String {
    text.iter().filter(|byte| (b' '..=b'~').contains(byte)).take(60).map(|&byte| char::from(byte)).collect()
}
