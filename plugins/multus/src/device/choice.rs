//! Which of a pod's devices an attachment gets.

use std::cell::LazyCell;

use braid_cni::{Code, Error, Result, quote};

use super::claims::{Allocation, Claims, State};
use super::{Device, KubeletDevices};
use crate::delegate::Delegate;

/// KubeVirt's markers publish a node's bridges as resources, for the scheduler alone.
const MARKER_PREFIXES: [&str; 2] = ["bridge.network.kubevirt.io/", "ovs-cni.network.kubevirt.io/"];
/// How many devices that do not count an error describes.
const MAX_REMARKS: usize = 3;

type Lazy<'a, T> = LazyCell<Result<T>, Box<dyn FnOnce() -> Result<T> + 'a>>;

/// A pod's devices. Each source is asked at most once, and only when a network has a resource.
pub(crate) struct PodDevices<'a> {
    has_claims: bool,
    kubelet: Lazy<'a, KubeletDevices>,
    claims: Lazy<'a, Claims>,
}

/// The names by which a claim can point at an attachment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AttachmentNames<'a> {
    network: &'a str,
    interface: &'a str,
}

impl<'a> AttachmentNames<'a> {
    /// The network's namespace, if it has one, does not count.
    pub(crate) fn new(network: &'a str, interface: &'a str) -> Self {
        Self { network: network.rsplit('/').next().unwrap_or(network), interface }
    }
}

/// An attachment whose network has a resource.
pub(crate) struct Need<'a> {
    pub(crate) resource: &'a str,
    pub(crate) names: AttachmentNames<'a>,
    /// It may go without: the node's config gives its network to every pod, or the pod names a device itself.
    pub(crate) is_optional: bool,
    pub(crate) attached: &'a [Delegate],
    /// The attachments that will follow it.
    pub(crate) later: &'a [AttachmentNames<'a>],
}

/// How a device's claim names an attachment, the most telling first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    RequestToInterface,
    ClaimToInterface,
    RequestToNetwork,
    ClaimToNetwork,
    None,
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    device: &'a Device,
    allocation: Option<&'a Allocation>,
}

impl<'a> PodDevices<'a> {
    /// `has_claims` may be from a copy of the pod that is out of date.
    pub(crate) fn new(
        has_claims: bool,
        ask_kubelet: impl FnOnce() -> Result<KubeletDevices> + 'a,
        read_claims: impl FnOnce() -> Result<Claims> + 'a,
    ) -> Self {
        Self { has_claims, kubelet: LazyCell::new(Box::new(ask_kubelet)), claims: LazyCell::new(Box::new(read_claims)) }
    }

    /// `None` if the resource only steers the scheduler, or the need is optional.
    pub(crate) fn device_for(&self, need: &Need<'_>) -> Result<Option<Device>> {
        if MARKER_PREFIXES.iter().any(|prefix| need.resource.starts_with(prefix)) {
            return Ok(None);
        }
        let kubelet = self.kubelet.as_ref();
        if !self.has_claims {
            let chosen = choose(need, candidates(need.resource, kubelet.ok(), &[]));
            if chosen.is_some() || need.is_optional {
                return kubelet.map(|_| chosen.map(|chosen| chosen.device.clone())).map_err(Error::clone);
            }
        }
        let claims = self.claims.as_ref().map_err(Error::clone)?;
        let all = candidates(need.resource, kubelet.ok(), &claims.allocations);
        let count = all.len();
        let unknown = |cause: &Error| {
            let msg = format!("no device of resource {}: {}", quote(need.resource), cause.msg);
            Error { msg, ..cause.clone() }
        };
        let is_relevant =
            |each: &&Allocation| each.extended_resource.as_deref().is_none_or(|name| name == need.resource);
        let relevant = || claims.allocations.iter().filter(is_relevant);
        let mut passing = relevant().filter_map(|each| Some((each, each.error().filter(|error| is_passing(error))?)));

        if let Some(chosen) = choose(need, all) {
            // The choice would be another once the claim can be read.
            let is_better =
                |other: &Allocation| other.link(need.names) < chosen.link(need.names) || other.claim == need.resource;
            return match passing.find(|(other, _)| is_better(other)) {
                Some((_, cause)) => Err(unknown(cause)),
                None => Ok(Some(chosen.device.clone())),
            };
        }
        let is_limit = claims.limits.contains(need.resource);
        let needs_kubelet = is_limit || relevant().any(|each| each.claim == need.resource);
        if let Some(cause) = kubelet.err().filter(|_| needs_kubelet) {
            return Err(unknown(cause));
        }
        // The kubelet has admitted the pod with this resource and given it no device, so the resource has none.
        if is_limit && count == 0 {
            return Ok(None);
        }
        if let Some((_, cause)) = passing.next() {
            return Err(unknown(cause));
        }
        if need.is_optional {
            return Ok(None);
        }
        Err(relevant().find_map(Allocation::error).map_or_else(|| too_few(need, count, relevant()), unknown))
    }
}

fn is_passing(error: &Error) -> bool {
    error.code == Code::TRY_AGAIN
}

fn too_few<'a>(need: &Need<'_>, count: usize, allocations: impl Iterator<Item = &'a Allocation>) -> Error {
    let remark = |each: &Allocation| {
        let reason = match &each.state {
            State::AdminAccess => "is for admin access".to_owned(),
            State::Unusable(reason) => reason.clone(),
            State::Usable(other) if other.resource != need.resource => format!("is of {}", quote(&other.resource)),
            State::Usable(_) | State::Unknown(_) => return None,
        };
        Some(format!(". Device {} of claim {} {reason}", each.address.device, each.claim))
    };
    Error::config(format!(
        "too few devices of resource {}: the pod has {count}{}. Request one for each attachment, in a container's \
         resources.limits or in a claim",
        quote(need.resource),
        allocations.filter_map(remark).take(MAX_REMARKS).collect::<String>()
    ))
}

/// The pod's devices of `resource`, in the order in which they go out. One that is shared is there once for each share.
fn candidates<'a>(
    resource: &str,
    kubelet: Option<&'a KubeletDevices>,
    allocations: &'a [Allocation],
) -> Vec<Candidate<'a>> {
    let usable = |allocation: &'a Allocation| match &allocation.state {
        State::Usable(device) if device.resource == resource => {
            Some(Candidate { device, allocation: Some(allocation) })
        }
        _ => None,
    };
    let by_attributes: Vec<_> = allocations.iter().filter_map(usable).collect();
    let Some(kubelet) = kubelet else { return by_attributes };

    let by_claim_name = kubelet.of_claims.iter().filter_map(|(device, address)| {
        let allocation = allocations.iter().find(|each| each.claim == device.resource && each.address == *address);
        let is_settled = |each: &'a Allocation| matches!(each.state, State::AdminAccess) || usable(each).is_some();
        (!allocation.is_some_and(is_settled)).then_some(Candidate { device, allocation })
    });
    let mut all: Vec<_> =
        kubelet.of_plugins.iter().map(|device| Candidate { device, allocation: None }).chain(by_claim_name).collect();
    all.retain(|each| each.device.resource == resource && !by_attributes.iter().any(|it| it.device == each.device));
    // The kubelet lists a device for each container that has it.
    all.sort_by_key(|each| each.device);
    all.dedup_by_key(|each| each.device);
    all.extend(by_attributes);
    all
}

/// The device whose claim names the attachment, or else the first that no later attachment is named for.
fn choose<'a>(need: &Need<'_>, mut free: Vec<Candidate<'a>>) -> Option<Candidate<'a>> {
    for holder in need.attached {
        let held = free.iter().enumerate().filter(|(_, each)| holder.device.as_ref() == Some(each.device));
        if let Some((position, _)) = held.min_by_key(|(_, each)| each.link(holder.names())) {
            free.remove(position);
        }
    }
    let last_resort = free.first().copied();
    let mut waiting: Vec<_> = std::iter::once(&need.names).chain(need.later).copied().enumerate().collect();
    // Of two devices that suit equally, an attachment leaves the one that more others can use.
    let suitors = |each: &Candidate<'_>| waiting.iter().filter(|(_, names)| each.link(*names) != Link::None).count();
    let mut free: Vec<_> = free.into_iter().map(|each| (each, suitors(&each))).collect();
    for link in [Link::RequestToInterface, Link::ClaimToInterface, Link::RequestToNetwork, Link::ClaimToNetwork] {
        for (turn, names) in std::mem::take(&mut waiting) {
            let linked = free.iter().enumerate().filter(|(_, (each, _))| each.link(names) == link);
            match linked.min_by_key(|(_, (_, suitors))| *suitors).map(|(position, _)| position) {
                Some(position) if turn == 0 => return Some(free.remove(position).0),
                Some(position) => _ = free.remove(position),
                None => waiting.push((turn, names)),
            }
        }
    }
    // The later network that a device is named for may be of another resource.
    free.first().map(|(each, _)| *each).or(last_resort)
}

impl Candidate<'_> {
    fn link(&self, names: AttachmentNames<'_>) -> Link {
        self.allocation.map_or(Link::None, |allocation| allocation.link(names))
    }
}

impl Allocation {
    fn link(&self, AttachmentNames { network, interface }: AttachmentNames<'_>) -> Link {
        let is_request = |name: &str| self.request.split('/').any(|part| part == name);
        let is_claim = |name: &str| self.entries.iter().any(|entry| entry == name);
        if is_request(interface) {
            Link::RequestToInterface
        } else if is_claim(interface) {
            Link::ClaimToInterface
        } else if is_request(network) {
            Link::RequestToNetwork
        } else if is_claim(network) {
            Link::ClaimToNetwork
        } else {
            Link::None
        }
    }

    fn error(&self) -> Option<&Error> {
        if let State::Unknown(error) = &self.state { Some(error) } else { None }
    }
}
