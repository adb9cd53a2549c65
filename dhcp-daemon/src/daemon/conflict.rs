//! Keeps a server that has lost its leases from giving one address to two pods on this node.
//!
//! Tasks here wait for each other, but never in a circle: one whose address is in use asks nobody, and one that asks
//! is asked only by a first acquisition, which nobody asks.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::lease_task::Command;
use super::leases::Leases;
use crate::packet_socket::PacketSocket;
use crate::store::{AttachmentKey, Owner};

/// For a server with several threads to handle the owner's request before ours.
const HEAD_START: Duration = Duration::from_millis(50);

/// What the other leases need to know of one.
#[derive(Debug, Clone)]
pub(super) struct Claim {
    pub(super) client_id: Vec<u8>,
    pub(super) address: Ipv4Addr,
    pub(super) parent: Option<u32>,
    /// False once a lost address is off the interface.
    pub(super) in_use: bool,
}

impl Claim {
    pub(super) fn new(owner: &Owner, address: Ipv4Addr) -> Self {
        Self { client_id: owner.profile.client_id.clone(), address, parent: owner.parent, in_use: true }
    }
}

/// Another live attachment that has the address.
pub(super) enum Conflict {
    /// To a server the two are one client, so a DECLINE or a RELEASE would end the other's lease.
    SameClient(AttachmentKey),
    OtherClient(AttachmentKey),
}

/// Before `requester` takes up an offer of `address`, has its owner extend its lease. A server that then records
/// the owner's lease refuses the request. That is better than a DECLINE, after which it may refuse the owner too.
pub(super) async fn refresh_current_owner(leases: &Leases, requester: &Owner, address: Ipv4Addr) {
    let claims = leases.claims_on(address);
    if claims.iter().any(|(key, claim)| *key == requester.key && claim.in_use) {
        return;
    }
    for (other, claim) in claims {
        if claim.in_use
            && other.network == requester.key.network
            && claim.client_id != requester.profile.client_id
            && leases.ask(&other, Command::Defend).await.is_some()
        {
            tokio::time::sleep(HEAD_START).await;
        }
    }
}

/// The other attachment that uses `address`. If there is none, the caller must set its claim before it awaits anything.
pub(super) async fn find(
    leases: &Leases,
    requester: &Owner,
    address: Ipv4Addr,
    socket: Option<&PacketSocket>,
) -> Option<Conflict> {
    let own = leases.claims_on(address).into_iter().find(|(key, _)| *key == requester.key).map(|(_, claim)| claim);
    // A guest keeps its address through the loss of its lease.
    if own.as_ref().is_some_and(|claim| claim.in_use) {
        return None;
    }
    let (mut examined, mut answers_arp) = (vec![requester.key.clone()], None);
    // The list is read again after every wait, so that nothing comes between the last reading and the claim.
    while let Some((other, claim)) = leases.claims_on(address).into_iter().find(|(key, _)| !examined.contains(key)) {
        examined.push(other.clone());
        let same_client = claim.client_id == requester.profile.client_id;
        // One that has lost its lease goes on asking for it, and under our id it would get it.
        if !(claim.in_use || same_client && own.is_none()) {
            continue;
        }
        // Two networks may be one segment, or separate ones with the same subnet and, in different namespaces, the same
        // name. Only the link can tell. On one parent it need not, and may not: private macvlans do not hear each other.
        let same_parent = claim.parent.is_some() && claim.parent == requester.parent;
        if other.network != requester.key.network || !same_parent {
            if let (None, Some(socket)) = (answers_arp, socket) {
                answers_arp = Some(socket.resolve(address).await.is_some());
            }
            if answers_arp != Some(true) {
                continue;
            }
        }
        if leases.ask(&other, Command::Probe).await.is_some() {
            return Some(if same_client { Conflict::SameClient(other) } else { Conflict::OtherClient(other) });
        }
    }
    None
}
