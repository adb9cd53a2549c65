//! Why an allocation or a release failed.

use std::fmt;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::PathBuf;

use braid_cluster::ApiError;
use braid_cni::Code;
use braid_host::file::FileError;

use crate::Range;
use crate::protocol::{Holder, IpamClaimId};
use crate::store::ownership::SetAside;
use crate::store::pools::MAX_ENTRIES;

/// A failure of the store or the allocator.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    File(std::sync::Arc<FileError>),
    /// The API server keeps this node to its own reservations.
    #[error("node {node} has the reservation: {refusal}")]
    OfOtherNode { node: String, refusal: ApiError },
    #[error("the IPPool resource is not installed; install the Whereabouts CRDs")]
    NoCrds,
    #[error(
        "range {range} is full: all {} of its addresses are held; widen it, or see `kubectl braid who {}`",
        range.capacity(),
        range.subnet()
    )]
    Full { range: Box<Range> },
    #[error("range {range} is full: {holder}; widen it, or see `kubectl braid who {}`", range.subnet())]
    FullOf { range: Box<Range>, holder: Occupant },
    #[error("the requested address is taken: {0}; `kubectl braid who {address}` says why", address = .0.address)]
    Requested(Occupant),
    #[error(
        "requested address {address} is not in node {node}'s slice {slice}; ask for one that is, or use its own node"
    )]
    OutsideSlice { address: IpAddr, node: String, slice: ipnet::IpNet },
    #[error("the address that by_ordinal gives replica {ordinal} is taken: {holder}; `kubectl braid who {}` says why", holder.address)]
    OrdinalTaken { ordinal: u32, holder: Occupant },
    #[error("ipam.by_ordinal needs a StatefulSet's replica, and pod {0} has no ordinal; use another network for it")]
    NoOrdinal(String),
    #[error(
        "ipam.by_ordinal has no address for ordinal {ordinal}: range {range} has {capacity}, counted from 0; widen it"
    )]
    OrdinalPastEnd { ordinal: u32, range: String, capacity: u128 },
    #[error("no nodeSelector in ipam.ipRanges matches node {node}; give it the labels of one, such as {example}")]
    NoRangeForNode { node: String, example: String },
    #[error("requested address {address} is in a range whose nodeSelector {selector} does not match node {node}")]
    RequestedOnOtherNodes { address: IpAddr, selector: String, node: String },
    #[error("the pod must have {address}, but host {mac} answers for it on the link; give that host another address")]
    InUseOnLink { address: IpAddr, mac: String },
    #[error(
        "hosts on the link answer for {count} addresses in a row, the last {address} at {mac}; exclude theirs from the range"
    )]
    TooManyInUse { count: usize, address: IpAddr, mac: String },
    #[error("the pod's sticky address is not free yet: {0}; `kubectl braid who {address}` says why", address = .0.address)]
    Predecessor(Occupant),
    #[error("IPAMClaim {name} {fault}")]
    IpamClaim { name: String, fault: IpamClaimFault },
    #[error(
        "IPPool {0} is as large as the API server can store; run braid-controller, or set \"storage\": \"per-address\""
    )]
    PoolTooLarge(String),
    #[error(
        "IPPool {pool} would need {held} entries, past the limit of {MAX_ENTRIES}; free addresses, or keep \"storage\": \"per-address\""
    )]
    TooManyToFill { pool: String, held: usize },
    #[error("IPPool {pool} has spec.range {range:?}, from which {address} has no offset; correct the pool")]
    PoolRange { pool: String, range: String, address: IpAddr },
    #[error(
        "node {node} has no usable slice in NodeSlicePool {pool}; check the log of braid-controller, or of node-slice-controller if the chart has whereabouts.nodeSliceController.enabled"
    )]
    NoSlice { node: String, pool: String },
    #[error("other writers kept {0} busy for too long; the next attempt starts afresh")]
    Contended(String),
    #[error("timed out after {after:.1?} waiting for {waiting_for}")]
    TimedOut { waiting_for: String, after: std::time::Duration },
    #[error("the caller went away before the address was ready")]
    Abandoned,
    #[error("{} is not a record that this version can read; remove it if its pod is gone", braid_host::root::display(.0))]
    Record(PathBuf),
}

/// Why a pod cannot have the addresses of the IPAMClaim that it names. It reads on from that name.
#[derive(Debug, Clone, thiserror::Error)]
pub enum IpamClaimFault {
    #[error("does not exist yet; the pod starts once it does")]
    Missing,
    #[error(
        "cannot exist: its CRD is not installed; set the chart's whereabouts.ipamClaimCRD, or install it with KubeVirt's ipam-extensions"
    )]
    NoCrd,
    #[error("was deleted and made again while this sandbox was starting; the next sandbox uses the new one")]
    Replaced,
    #[error("kept changing while its status was written; the next attempt starts afresh")]
    Changed,
    #[error("is for network {its:?}, and this one is {ours:?}; correct its spec.network, or name another claim")]
    OtherNetwork { its: String, ours: String },
    #[error("is already used by this pod's interface {0}; each interface needs a claim of its own")]
    SecondInterface(String),
    #[error("asks in status.ips for an address that is taken: {0}. To get another address, empty status.ips")]
    Taken(Box<Occupant>),
    #[error(
        "has a running pod with {0}, which is in no subnet that the network has on this node; stop that pod first, or use a node that has the subnet"
    )]
    LeftBehind(IpAddr),
    #[error(
        "has no addresses in the migration's source, so the guest's own would be freed under it; restart the VM to give it persistent ones"
    )]
    NothingToMigrate,
}

/// Who has an address, for a message.
#[derive(Debug, Clone)]
pub struct Occupant {
    address: IpAddr,
    pub(crate) podref: Box<str>,
    node: Box<str>,
    parked: bool,
    ipam_claim: Option<Box<IpamClaimId>>,
    pub(crate) set_aside: Option<Box<SetAside>>,
}

impl Occupant {
    pub(crate) fn new(address: IpAddr, holder: Holder, node: String) -> Self {
        Self {
            address,
            parked: holder.is_parked(),
            ipam_claim: holder.ipam_claim().map(Box::new),
            podref: holder.podref.into(),
            set_aside: None,
            node: node.into(),
        }
    }
}

impl fmt::Display for Occupant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, podref, node, parked, ipam_claim, set_aside } = self;
        if let Some(id) = ipam_claim {
            return write!(f, "{address} is held by IPAMClaim {id}, until that and its pods are gone");
        }
        if let Some(SetAside { mac, until }) = set_aside.as_deref() {
            return write!(
                f,
                "{address} is set aside until {until:.0}, because host {mac} answered for it on the link"
            );
        }
        match (podref.is_empty(), parked, node.is_empty()) {
            (true, ..) => write!(f, "{address} is held in another pool"),
            (_, true, _) => write!(f, "{address} is kept for pod {podref}"),
            (.., true) => write!(f, "{address} is held by pod {podref}"),
            _ => write!(f, "{address} is held by pod {podref} on node {node}"),
        }
    }
}

impl Error {
    /// Whether the ADD would succeed if somebody released an address.
    pub(crate) fn is_for_want_of_an_address(&self) -> bool {
        matches!(
            self,
            Self::Full { .. }
                | Self::FullOf { .. }
                | Self::Requested(_)
                | Self::Predecessor(_)
                | Self::OrdinalTaken { .. }
                | Self::IpamClaim { fault: IpamClaimFault::Taken(_), .. }
        )
    }

    /// Whether the same call may succeed with nobody's help.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Api(error) => error.is_transient(),
            Self::File(error) => error.kind() == ErrorKind::TimedOut,
            Self::Predecessor(_) | Self::NoSlice { .. } | Self::Contended(_) | Self::Abandoned => true,
            Self::TimedOut { .. } | Self::TooManyInUse { .. } => true,
            Self::IpamClaim { fault, .. } => {
                matches!(fault, IpamClaimFault::Missing | IpamClaimFault::Replaced | IpamClaimFault::Changed)
            }
            _ => false,
        }
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::File(error.into())
    }
}

impl From<Error> for braid_cni::Error {
    fn from(error: Error) -> Self {
        let code = match error {
            _ if error.is_transient() => Code::TRY_AGAIN,
            Error::File(_) | Error::Record(_) => Code::IO,
            _ => Code::OTHER,
        };
        Self::new(code, error)
    }
}
