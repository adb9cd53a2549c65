//! `bandwidth`: limits a pod's rates at the node's end of its veth, where the pod cannot lift them.

use braid_cni::{Call, CniResult, Error, Failures, Result, Undo, Version, quote};
use braid_netlink::{Link, LinkKind, Netlink, NewLink, TokenBucket};
use serde::Deserialize;

use super::Step;
use crate::config::Config;
use crate::interface::node_end;
use crate::ledger::{Ledger, Owner};
use crate::pod::{Pod, host_interface};

const LEDGER: Ledger = Ledger("bandwidth");
const QUEUE_MILLISECONDS: u64 = 25;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Bandwidth {
    ingress_rate: Option<u64>,
    ingress_burst: Option<u64>,
    egress_rate: Option<u64>,
    egress_burst: Option<u64>,
    runtime_config: RuntimeConfig,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RuntimeConfig {
    bandwidth: Option<Box<Bandwidth>>,
}

impl Bandwidth {
    /// The limits towards the pod and from it. A pod's own count only if the network sets none.
    fn limits(&self) -> Result<(Option<TokenBucket>, Option<TokenBucket>)> {
        let own = [self.ingress_rate, self.ingress_burst, self.egress_rate, self.egress_burst];
        let keys = self.runtime_config.bandwidth.as_deref().filter(|_| own == [None; 4]).unwrap_or(self);
        let ingress = bucket("ingress", keys.ingress_rate.unwrap_or(0), keys.ingress_burst.unwrap_or(0))?;
        Ok((ingress, bucket("egress", keys.egress_rate.unwrap_or(0), keys.egress_burst.unwrap_or(0))?))
    }
}

fn bucket(direction: &str, bits_per_second: u64, burst_bits: u64) -> Result<Option<TokenBucket>> {
    if (bits_per_second, burst_bits) == (0, 0) {
        return Ok(None);
    }
    let bytes_per_second = bits_per_second / 8;
    if bytes_per_second == 0 || burst_bits < 8 {
        return Err(Error::config(format!("{direction}Rate and {direction}Burst must both be set, to 8 bits or more")));
    }
    let burst_bytes = u32::try_from(burst_bits / 8).ok().filter(|bytes| *bytes < u32::MAX);
    let burst_bytes = burst_bytes.ok_or_else(|| Error::config(format!("{direction}Burst must be below 4 GiB")))?;
    let queue = bytes_per_second.saturating_mul(QUEUE_MILLISECONDS) / 1000 + u64::from(burst_bytes);
    Ok(Some(TokenBucket { bytes_per_second, burst_bytes, queue_bytes: queue.try_into().unwrap_or(u32::MAX) }))
}

impl Config for Bandwidth {
    fn validate(&self) -> Result<()> {
        self.limits().map(drop)
    }
}

impl Step for Bandwidth {
    const OLDEST: Version = Version::V0_3_0;

    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()> {
        let (ingress, egress) = self.limits()?;
        if ingress.is_none() && egress.is_none() {
            return Ok(());
        }
        let pod = Pod::open(call)?;
        let veth = node_end(&pod, &pod.link()?, result)?;
        if let Some(bucket) = ingress {
            pod.host.add_token_bucket(&veth, &bucket)?;
            let veth = veth.clone();
            undo.push(move || Netlink::open()?.delete_token_bucket(&veth));
        }
        // Only what a link sends can be queued, so what the veth receives is sent through an ifb.
        if let Some(bucket) = egress {
            let owner = LEDGER.owner(call)?;
            let name = ifb_name(&owner);
            LEDGER.write(&owner)?;
            undo.push(move || remove(&owner));
            let (kind, mtu) = (LinkKind::Ifb, Some(veth.mtu));
            pod.host.add_link(&NewLink { name: &name, kind, mtu, tx_queue_len: Some(0), ..NewLink::default() })?;
            let ifb = pod.host.link(&name)?;
            pod.host.set_up(&ifb)?;
            pod.host.add_token_bucket(&ifb, &bucket)?;
            pod.host.redirect_ingress(&veth, &ifb)?;
            result.interfaces.push(host_interface(&ifb));
        }
        Ok(())
    }

    fn verify(&self, call: &Call, result: &CniResult) -> Result<()> {
        let (ingress, egress) = self.limits()?;
        let pod = Pod::open(call)?;
        let expect = |link: Link, bucket| match pod.host.has_token_bucket(&link, &bucket)? {
            true => Ok(()),
            false => Err(Error::other(format!("the rate limit on {} is missing or differs", quote(&link.name)))),
        };
        if let Some(bucket) = ingress {
            expect(node_end(&pod, &pod.link()?, result)?, bucket)?;
        }
        egress.map_or(Ok(()), |bucket| expect(pod.host.link(&ifb_name(&LEDGER.owner(call)?))?, bucket))
    }

    /// The limits on the veth go with it. Only the ifb would outlive the pod.
    fn remove(call: &Call) -> Result<()> {
        remove(&LEDGER.owner(call)?)
    }

    fn collect(call: &Call) -> Result<()> {
        let mut failures = Failures::default();
        for owner in LEDGER.stale(call)? {
            failures.note(remove(&owner));
        }
        failures.finish()
    }
}

fn ifb_name(owner: &Owner) -> String {
    owner.name("bwp", 15)
}

fn remove(owner: &Owner) -> Result<()> {
    let host = Netlink::open()?;
    if let Some(ifb) = host.find_link(&ifb_name(owner))? {
        host.delete_link(&ifb)?;
    }
    LEDGER.erase(owner)
}
