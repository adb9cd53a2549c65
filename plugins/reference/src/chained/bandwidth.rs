//! `bandwidth`: limits a pod's rates at the node's end of its veth, where the pod cannot lift them.

use std::time::Duration;

use braid_cni::{Call, CniResult, Error, Failures, Result, Undo, Version, quote};
use braid_netconf::bandwidth::{Bandwidth, Limit};
use braid_netlink::{Link, LinkKind, Netlink, NewLink, TokenBucket};

use super::ChainedPlugin;
use crate::altname;
use crate::interface::node_end;
use crate::owners::{Owner, OwnerStore};
use crate::pod::{Pod, host_interface};

const OWNERS: OwnerStore = OwnerStore("bandwidth");
/// How much may wait beyond the burst.
const QUEUE_LATENCY: Duration = Duration::from_millis(25);
/// A pod's annotation has no burst, and the plugin needs one. So containerd and CRI-O each send the largest that they
/// can, in bits. The largest signed number is a common way to say the same.
const PLACEHOLDER_BURSTS: [u64; 3] = [u32::MAX as u64, u32::MAX as u64 * 8 - 1, i32::MAX as u64];
const DEFAULT_BURST: Duration = Duration::from_millis(100);
/// All that the kernel's 32 bits of ticks can say, and so the most that upstream ever grants.
const LONGEST_BURST: Duration = Duration::from_secs(274);
/// In bytes. A frame that is larger than the burst is dropped, and a veth's may have 64 KiB.
const SMALLEST_REDUCED_BURST: u64 = 128 * 1024;

impl ChainedPlugin for Bandwidth {
    const OLDEST: Version = Version::V0_3_0;

    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()> {
        let (ingress, egress) = self.limits()?;
        if ingress.is_none() && egress.is_none() {
            return Ok(());
        }
        let pod = Pod::open(call)?;
        let veth = node_end(&pod, &pod.link()?, result)?;
        if let Some(bucket) = ingress.map(bucket) {
            pod.host.add_token_bucket(&veth, &bucket)?;
            let veth = veth.clone();
            undo.push(move || Netlink::open()?.delete_token_bucket(&veth));
        }
        // Only what a link sends can be queued, so what the veth receives is sent through an ifb.
        if let Some(bucket) = egress.map(bucket) {
            let owner = OWNERS.owner(call)?;
            let name = ifb_name(&owner);
            OWNERS.write(&owner)?;
            undo.push(move || remove(&owner));
            let (kind, mtu) = (LinkKind::Ifb, Some(veth.mtu));
            pod.host.add_link(&NewLink { name: &name, kind, mtu, tx_queue_len: Some(0), ..NewLink::default() })?;
            let ifb = pod.host.link(&name)?;
            altname::add(&pod.host, &ifb, &ifb_altname(&name));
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
        let expect = |link: Link, limit: Limit| {
            let has = |bucket| pod.host.has_token_bucket(&link, &bucket);
            if has(bucket(limit))? || has(unreduced_bucket(limit))? {
                return Ok(());
            }
            Err(Error::other(format!("the rate limit on {} is missing or differs", quote(&link.name))))
        };
        if let Some(limit) = ingress {
            let link = crate::kubevirt::bridged_link(&pod)?.map_or_else(|| pod.link(), Ok)?;
            expect(node_end(&pod, &link, result)?, limit)?;
        }
        let Some(limit) = egress else { return Ok(()) };
        let owner = OWNERS.owner(call)?;
        let missing = || Error::other(format!("link {} does not exist", quote(ifb_name(&owner))));
        expect(find_ifb(&pod.host, &owner)?.ok_or_else(missing)?, limit)
    }

    /// The limits on the veth go with it. Only the ifb would outlive the pod.
    fn remove(call: &Call) -> Result<()> {
        remove(&OWNERS.owner(call)?)
    }

    fn gc(call: &Call) -> Result<()> {
        let mut failures = Failures::default();
        for owner in OWNERS.stale(call)? {
            failures.note(remove(&owner));
        }
        failures.finish()
    }
}

/// A bucket starts full, so a burst that is vast beside the rate would be no limit at all.
fn bucket(limit: Limit) -> TokenBucket {
    let longest = if PLACEHOLDER_BURSTS.contains(&limit.burst_bits) { DEFAULT_BURST } else { LONGEST_BURST };
    bucket_of(limit, (limit.burst_bits / 8).min(bytes_in(limit, longest).max(SMALLEST_REDUCED_BURST)))
}

/// What upstream and earlier releases gave a pod, which may still be running.
fn unreduced_bucket(limit: Limit) -> TokenBucket {
    bucket_of(limit, limit.burst_bits / 8)
}

fn bucket_of(limit: Limit, burst_bytes: u64) -> TokenBucket {
    let narrow = |bytes: u64| u32::try_from(bytes).unwrap_or(u32::MAX);
    TokenBucket {
        bytes_per_second: limit.bytes_per_second,
        burst_bytes: narrow(burst_bytes),
        queue_bytes: narrow(bytes_in(limit, QUEUE_LATENCY).saturating_add(burst_bytes)),
    }
}

fn bytes_in(limit: Limit, time: Duration) -> u64 {
    (u128::from(limit.bytes_per_second) * time.as_millis() / 1000).try_into().unwrap_or(u64::MAX)
}

fn ifb_name(owner: &Owner) -> String {
    owner.name("bwp", 15)
}

fn ifb_altname(name: &str) -> String {
    format!("braid-{name}")
}

fn find_ifb(host: &Netlink, owner: &Owner) -> Result<Option<Link>> {
    let name = ifb_name(owner);
    Ok(host.find_link(&ifb_altname(&name))?.or(host.find_link(&name)?).filter(|link| link.kind == LinkKind::Ifb))
}

fn remove(owner: &Owner) -> Result<()> {
    let host = Netlink::open()?;
    if let Some(ifb) = find_ifb(&host, owner)? {
        host.delete_link(&ifb)?;
    }
    OWNERS.remove(owner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn burst_and_queue(bits_per_second: u64, burst_bits: u64) -> (u32, u32) {
        let bucket = bucket(Limit::new("ingress", bits_per_second, burst_bits).unwrap().unwrap());
        (bucket.burst_bytes, bucket.queue_bytes)
    }

    #[test]
    fn a_placeholder_becomes_a_tenth_of_a_second_with_room_for_any_frame() {
        for placeholder in PLACEHOLDER_BURSTS {
            assert_eq!(burst_and_queue(1_000_000_000, placeholder), (12_500_000, 15_625_000));
            assert_eq!(burst_and_queue(1000, placeholder), (131_072, 131_075));
        }
    }

    #[test]
    fn a_chosen_burst_is_kept_up_to_274_seconds_and_no_size_wraps() {
        assert_eq!(burst_and_queue(1_000_000, 200_000_000).0, 25_000_000);
        assert_eq!(burst_and_queue(1_000_000, 4_000_000_000).0, 274 * 125_000);
        assert_eq!(burst_and_queue(u64::MAX, u64::from(u32::MAX) * 8 - 1), (u32::MAX - 1, u32::MAX));
    }
}
