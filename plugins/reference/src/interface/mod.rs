//! The plugins that give a pod an interface, and the skeleton that runs them.

mod addressing;
mod bond;
mod bridge;
mod dummy;
mod host_device;
mod ipvlan;
mod loopback;
mod macvlan;
mod master;
pub(crate) mod node_access;
mod node_link;
mod ptp;
mod routes;
mod shared_links;
mod tap;
mod veth;
mod vlan;
mod vlan_parent;

use std::cell::Cell;
use std::marker::PhantomData;

use braid_cni::ipam::{Ipam, PreparedAdd};
use braid_cni::{Call, CniResult, Code, Dns, Error, Failures, Interface, Mac, Plugin, Result, Undo, Verb, json, quote};
use braid_netconf::config::Config;
use braid_netconf::pod_identity::interface_mac;
use braid_netlink::{Link, LinkKind, Setting};
use nix::errno::Errno;

pub(crate) use self::addressing::{ignore_exists, wait_for_dad};
pub(crate) use self::loopback::Loopback;
pub(crate) use self::tap::{HELPER as TAP_HELPER, run_helper as run_tap_helper};
pub(crate) use self::veth::node_end;
use crate::pod::{Pod, expect, previous_result};
use crate::{announce, kubevirt};

/// What is particular to one kind of interface. The implementing type is the plugin's config.
///
/// The methods of DEL and GC take no `self`, since they must work with a config that ADD refused.
pub(crate) trait Driver: Config {
    /// The kernel's name for the kind of link, or `None` if any will do.
    const KIND: Option<&'static str>;
    const NEEDS_IPAM: bool = false;
    /// Whether the link's carrier may come some time after it is set up.
    const NEGOTIATES_CARRIER: bool = false;

    /// Puts `CNI_IFNAME` in the pod, and returns the node's links that precede it in the result.
    ///
    /// After a failure the skeleton does all that DEL does, so `undo` is only for what DEL would leave.
    fn create<'a>(&self, pod: &'a Pod, undo: &mut Undo<'a>) -> Result<Vec<Interface>>;

    /// Records what DEL needs to undo a change of the link's MAC address, if the link outlives the pod.
    fn save_mac(_pod: &Pod, _link: &Link, _new: &Mac) -> Result<()> {
        Ok(())
    }

    /// The addresses and routes to use when there is no IPAM plugin.
    fn without_ipam(&self, _call: &Call) -> Result<CniResult> {
        Ok(CniResult::default())
    }

    /// Brings the link up with the result's addresses and routes, of which there may be none.
    fn connect(&self, pod: &Pod, link: &Link, result: &mut CniResult) -> Result<()> {
        addressing::apply(pod, link, result)
    }

    /// Whether the device is driven from user space, so that the pod gets no link.
    fn has_user_space_driver(&self) -> Result<bool> {
        Ok(false)
    }

    /// CHECK, beyond the link's kind, MAC, addresses and routes.
    fn verify(&self, _pod: &Pod, _link: &Link, _result: &CniResult) -> Result<()> {
        Ok(())
    }

    /// Takes the link out of the pod, if it is there.
    fn remove(pod: &Pod) -> Result<()> {
        // Hardware cannot be deleted. Under this name it belongs to another network, and is why ADD failed.
        let links = [kubevirt::bridged_link(pod)?, pod.find_link()?].into_iter().flatten();
        Ok(links.filter(|link| link.kind != LinkKind::Device).try_for_each(|link| pod.netlink.delete_link(&link))?)
    }

    /// Removes what the attachment has on the node, whether or not the pod still exists.
    fn clean_node(_call: &Call) -> Result<()> {
        Ok(())
    }

    /// Removes what stale attachments have on the node.
    fn gc(_call: &Call) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Skeleton<D>(PhantomData<fn() -> D>);

impl<D> Skeleton<D> {
    pub(crate) const NEW: Self = Self(PhantomData);
}

impl<D: Driver> Plugin for Skeleton<D> {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let driver = D::read(call)?;
        let dns: Option<Dns> = call.member("dns").map(|dns| json::decode_at(dns, "dns")).transpose()?;
        let ipam = crate::ipam::of(call)?;
        if D::NEEDS_IPAM && ipam.is_none() {
            return Err(Error::config("ipam.type is missing, and this plugin needs addresses"));
        }
        let ipam_add = ipam.as_ref().map(Ipam::prepare_add).transpose()?;
        let pod = Pod::open(call)?;
        pod.refuse_existing_link()?;

        let called_ipam = Cell::new(None);
        let mut result = Undo::on_failure(|after_teardown| {
            Undo::on_failure(|undo| {
                undo.push(|| tear_down::<D>(call, Some(&pod), called_ipam.get()));
                let on_node = driver.create(&pod, after_teardown)?;
                prepare_link(&driver, &pod)?;
                called_ipam.set(ipam.as_ref());
                let addresses = ipam_add.map_or_else(|| driver.without_ipam(call), PreparedAdd::run)?;
                attach(&driver, &pod, on_node, addresses)
            })
        })?;
        if let Some(dns) = dns.filter(|dns| !dns.is_empty()) {
            result.dns = dns;
        }
        Ok(result)
    }

    fn del(&self, call: &Call) -> Result<()> {
        // With an unreadable `ipam` section, ADD stopped before it had done anything.
        let ipam = crate::ipam::of(call).unwrap_or_default();
        tear_down::<D>(call, Pod::find(call)?.as_ref(), ipam.as_ref())
    }

    fn check(&self, call: &Call) -> Result<()> {
        let driver = D::read(call)?;
        let result = previous_result(call)?;
        let pod = Pod::open(call)?;
        forward_to_ipam(call)?;
        let is_ours = |listed: &&Interface| listed.name == call.ifname && listed.sandbox == call.netns;
        let listed = result.interfaces.iter().find(is_ours).ok_or_else(|| {
            Error::other(format!("prevResult lists no interface {} in {}", quote(&call.ifname), quote(&call.netns)))
        })?;
        if driver.has_user_space_driver()? {
            return Ok(());
        }
        let (link, bridged) = (pod.link()?, kubevirt::bridged_link(&pod)?);
        let made = bridged.as_ref().unwrap_or(&link);
        expect(made, "the kind", made.kind.name(), D::KIND.unwrap_or(made.kind.name()))?;
        if !listed.mac.is_empty() {
            expect(&link, "the MAC address", link.mac.to_string(), listed.mac.to_ascii_lowercase())?;
        }
        addressing::verify_addresses(&pod, &link, &result)?;
        if bridged.is_none() {
            addressing::verify_routes(&pod, &link, &result)?;
        }
        kubevirt::verify_silence(&pod, made)?;
        driver.verify(&pod, made, &result)
    }

    fn gc(&self, call: &Call) -> Result<()> {
        let mut failures = Failures::default();
        failures.note(D::gc(call));
        failures.note(forward_to_ipam(call));
        failures.finish()
    }

    fn status(&self, call: &Call) -> Result<()> {
        forward_to_ipam(call)
    }
}

/// What must be in place before IPAM runs, since that may set the link up and send from it.
fn prepare_link<D: Driver>(driver: &D, pod: &Pod) -> Result<()> {
    let (is_silent, mac) = (kubevirt::must_be_silent(pod.call)?, interface_mac(pod.call)?);
    if (!is_silent && mac.is_none()) || driver.has_user_space_driver()? {
        return Ok(());
    }
    let link = pod.link()?;
    if is_silent {
        kubevirt::silence(pod, &link)?;
    }
    let Some(mac) = mac.filter(|mac| *mac != link.mac) else { return Ok(()) };
    D::save_mac(pod, &link, &mac)?;
    pod.netlink.set(&link, &[Setting::Mac(&mac)]).map_err(|error| match error.errno() {
        Some(Errno::EADDRINUSE) => Error::new(
            Code::TRY_AGAIN,
            format!(
                "MAC address {mac} is in use on the parent link, as by an earlier sandbox of this pod; the pod starts \
                 once that is gone"
            ),
        ),
        _ => Error::from(error).within("stableMac"),
    })
}

fn attach<D: Driver>(driver: &D, pod: &Pod, on_node: Vec<Interface>, addresses: CniResult) -> Result<CniResult> {
    let link = if driver.has_user_space_driver()? { None } else { Some(pod.link()?) };
    let mut result = CniResult { interfaces: on_node, ..addresses };
    for ip in &mut result.ips {
        ip.interface = Some(result.interfaces.len());
    }
    result.interfaces.push(Interface {
        name: pod.call.ifname.clone(),
        mac: link.as_ref().map(|link| link.mac.to_string()).unwrap_or_default(),
        sandbox: pod.call.netns.clone(),
        ..Interface::default()
    });
    if let Some(link) = link {
        addressing::prepare_for_dhcp(pod, &link)?;
        driver.connect(pod, &link, &mut result)?;
        // Last, since an ADD that fails must not have drawn traffic away from whoever has the address.
        if !result.ips.is_empty() {
            announce::enable(pod, &link)?;
            announce::send(pod, &link, D::NEGOTIATES_CARRIER)?;
        }
    }
    Ok(result)
}

/// DEL, and the undoing of a failed ADD.
///
/// An address may be issued again as soon as it is released, so the link goes first, and if it will not go the
/// address stays held. DHCP is the exception: its RELEASE travels over the link, and its plugin takes the address
/// off the link before sending it. If that fails, a DEL keeps the link for the next try, and a failed ADD does not.
fn tear_down<D: Driver>(call: &Call, pod: Option<&Pod>, ipam: Option<&Ipam>) -> Result<()> {
    let mut failures = Failures::default();
    if let Some(dhcp) = ipam.filter(|ipam| ipam.kind() == "dhcp") {
        let released = failures.note(dhcp.del());
        if released.is_none() && call.verb == Verb::Del {
            return failures.finish();
        }
    }
    let remove_node_end = |()| if D::KIND == Some("veth") { veth::remove_node_end(call) } else { Ok(()) };
    let removed = failures.note(pod.map_or(Ok(()), D::remove).and_then(remove_node_end));
    if removed.is_some() {
        failures.note(D::clean_node(call));
        failures.note(ipam.filter(|ipam| ipam.kind() != "dhcp").map_or(Ok(()), Ipam::del));
    }
    failures.finish()
}

fn forward_to_ipam(call: &Call) -> Result<()> {
    crate::ipam::of(call)?.map_or(Ok(()), |ipam| ipam.forward())
}
