//! `loopback`: brings up the pod's `lo`, whatever `CNI_IFNAME` says.

use braid_cni::{Call, CniResult, Error, Interface, IpConfig, Plugin, Result, Undo};

use crate::pod::{Pod, expect};

const NAME: &str = "lo";

pub(crate) struct Loopback;

impl Plugin for Loopback {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let previous = call.prev_result()?;
        let pod = Pod::open(call)?;
        let link = pod.netlink.link(NAME)?;
        let addresses = Undo::on_failure(|undo| {
            pod.netlink.set_up(&link)?;
            if !link.up {
                undo.push(|| pod.netlink.set_down(&link));
            }
            let addresses = pod.netlink.addresses(&link)?;
            match addresses.iter().find(|held| !held.net.addr().is_loopback()) {
                Some(held) => Err(Error::other(format!("{} on the pod's \"lo\" is not a loopback address", held.net))),
                None => Ok(addresses),
            }
        })?;
        let first_of = |ipv6| addresses.iter().find(|held| held.net.addr().is_ipv6() == ipv6);
        Ok(previous.unwrap_or_else(|| CniResult {
            interfaces: vec![Interface {
                name: NAME.to_owned(),
                mac: link.mac.to_string(),
                sandbox: call.netns.clone(),
                ..Interface::default()
            }],
            ips: [first_of(false), first_of(true)]
                .into_iter()
                .flatten()
                .map(|held| IpConfig { interface: Some(0), address: held.net, gateway: None })
                .collect(),
            ..CniResult::default()
        }))
    }

    fn del(&self, call: &Call) -> Result<()> {
        let Some(pod) = Pod::find(call)? else { return Ok(()) };
        Ok(pod.netlink.set_down(&pod.netlink.link(NAME)?)?)
    }

    fn check(&self, call: &Call) -> Result<()> {
        let link = Pod::open(call)?.netlink.link(NAME)?;
        expect(&link, "the state", if link.up { "up" } else { "down" }, "up")
    }

    /// All of its state is in the pod.
    fn gc(&self, _call: &Call) -> Result<()> {
        Ok(())
    }

    fn status(&self, _call: &Call) -> Result<()> {
        Ok(())
    }
}
