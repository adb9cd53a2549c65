//! Traffic shaping and filtering. rtnetlink has no token bucket, so these messages follow `linux/pkt_sched.h` and `pkt_cls.h`.

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL};
use nix::errno::Errno;
use nix::libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, ETH_P_ALL, RTM_DELQDISC, RTM_DELTFILTER, RTM_GETQDISC,
    RTM_GETTFILTER, RTM_NEWQDISC, RTM_NEWTFILTER, SKF_AD_OFF, SKF_AD_PKTTYPE, TCA_KIND, TCA_OPTIONS,
};

use crate::attribute::{array, encode, find};
use crate::error::ignore_errors;
use crate::{Link, Netlink, Result};

const HEADER_LEN: usize = 20;
const ROOT: u32 = 0xffff_ffff;
const ROOT_HANDLE: u32 = 0x0001_0000;
const INGRESS: u32 = 0xffff_fff1;
const INGRESS_HANDLE: u32 = 0xffff_0000;
const EGRESS: u32 = 0xffff_fff3;
/// "brai" in ASCII.
const SILENCE_HANDLE: u32 = 0x6272_6169;
/// A filter's priority, 1, and the protocol that it applies to.
const FIRST_FOR_ALL_PROTOCOLS: u32 = 1 << 16 | (ETH_P_ALL as u16).to_be() as u32;
const PACKET_HOST: u32 = 0;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TC_ACT_UNSPEC: u32 = u32::MAX;
const TC_ACT_SHOT: u32 = 2;
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_BURST: u16 = 6;
const TCA_U32_CLASSID: u16 = 1;
const TCA_U32_SEL: u16 = 5;
const TCA_U32_ACT: u16 = 7;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
const TC_U32_TERMINAL: u8 = 1;
const TC_ACT_STOLEN: u32 = 4;
const TCA_EGRESS_REDIR: u32 = 1;
const TC_LINKLAYER_ETHERNET: u8 = 1;
const NANOSECONDS_PER_TICK: u64 = 64;
const LARGEST_JUMBO_FRAME: u32 = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBucket {
    pub bytes_per_second: u64,
    pub burst_bytes: u32,
    /// How much may wait for tokens before packets are dropped.
    pub queue_bytes: u32,
}

impl TokenBucket {
    /// The burst as sending time, in whole microseconds as `tc` and upstream round it. `None` if it must be given in
    /// bytes: 32 bits cannot say it, or the kernel would drop frames that the burst has room for.
    fn burst_ticks(&self) -> Option<u32> {
        let microseconds = (u64::from(self.burst_bytes) * 1_000_000).checked_div(self.bytes_per_second)?;
        let ticks = u32::try_from(microseconds * 1000 / NANOSECONDS_PER_TICK).ok()?;
        // `tbf_change` turns the time back into the largest frame, after cutting it to 32 bits of nanoseconds.
        let nanoseconds = (u64::from(ticks) * NANOSECONDS_PER_TICK).min(u32::MAX.into());
        let largest_frame = u128::from(nanoseconds) * u128::from(self.bytes_per_second) / 1_000_000_000;
        (largest_frame >= u128::from(self.burst_bytes.min(LARGEST_JUMBO_FRAME))).then_some(ticks)
    }

    fn options(&self) -> Vec<u8> {
        let rate = u32::try_from(self.bytes_per_second).unwrap_or(u32::MAX);
        let rate_spec = [&[0, TC_LINKLAYER_ETHERNET, 0, 0, 0, 0, 0, 0][..], &rate.to_ne_bytes()].concat();
        let no_peak_rate = vec![0; rate_spec.len()];
        let sizes = words(&[self.queue_bytes, self.burst_ticks().unwrap_or(u32::MAX), 0]);
        let mut options = encode(TCA_TBF_PARMS, &[rate_spec, no_peak_rate, sizes].concat());
        if rate == u32::MAX {
            options.extend(encode(TCA_TBF_RATE64, &self.bytes_per_second.to_ne_bytes()));
        }
        if self.burst_ticks().is_none() {
            options.extend(encode(TCA_TBF_BURST, &self.burst_bytes.to_ne_bytes()));
        }
        options
    }

    fn is_described_by(&self, options: &[u8]) -> bool {
        let word = |offset| array(find(options, &[TCA_TBF_PARMS])?, offset).map(u32::from_ne_bytes);
        let wide_rate = find(options, &[TCA_TBF_RATE64]).and_then(|value| array(value, 0)).map(u64::from_ne_bytes);
        wide_rate.or(word(8).map(u64::from)) == Some(self.bytes_per_second)
            && word(24) == Some(self.queue_bytes)
            && self.burst_ticks().is_none_or(|ticks| word(28) == Some(ticks))
    }
}

impl Netlink {
    /// Limits what the link sends.
    pub fn add_token_bucket(&self, link: &Link, bucket: &TokenBucket) -> Result<()> {
        let request = [header(link, ROOT_HANDLE, ROOT, 0), kind("tbf"), encode(TCA_OPTIONS, &bucket.options())];
        self.create(&format!("limiting the rate of link {:?}", link.name), RTM_NEWQDISC, &request.concat())
    }

    pub fn has_token_bucket(&self, link: &Link, bucket: &TokenBucket) -> Result<bool> {
        let operation = format!("reading the rate limit of link {:?}", link.name);
        let qdiscs = self.socket().dump(&operation, RTM_GETQDISC, &[0; HEADER_LEN])?;
        Ok(qdiscs.iter().filter(|qdisc| array(qdisc, 4) == Some(link.index.to_ne_bytes())).any(|qdisc| {
            let attributes = qdisc.get(HEADER_LEN..).unwrap_or_default();
            find(attributes, &[TCA_KIND]) == Some(b"tbf\0")
                && find(attributes, &[TCA_OPTIONS]).is_some_and(|options| bucket.is_described_by(options))
        }))
    }

    /// Succeeds if the link has none.
    pub fn delete_token_bucket(&self, link: &Link) -> Result<()> {
        let request = [header(link, ROOT_HANDLE, ROOT, 0), kind("tbf")].concat();
        self.delete_qdisc(&format!("removing the rate limit of link {:?}", link.name), &request)
    }

    /// Sends all that `link` receives through `target`, an ifb, where it can be shaped as if it were being sent.
    pub fn redirect_ingress(&self, link: &Link, target: &Link) -> Result<()> {
        let operation = format!("redirecting link {:?} to {:?}", link.name, target.name);
        self.create(&operation, RTM_NEWQDISC, &[header(link, INGRESS_HANDLE, INGRESS, 0), kind("ingress")].concat())?;

        let mirred = words(&[0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, target.index]);
        let action = [
            encode(TCA_ACT_KIND, b"mirred\0"),
            encode(TCA_ACT_OPTIONS | NLA_F_NESTED, &encode(TCA_MIRRED_PARMS, &mirred)),
        ];
        // A selector with one key whose mask is zero, which every packet matches.
        let mut selector = [0; 32];
        (selector[0], selector[2]) = (TC_U32_TERMINAL, 1);
        let options = [
            encode(TCA_U32_SEL, &selector),
            encode(TCA_U32_CLASSID, &(ROOT_HANDLE | 1).to_ne_bytes()),
            encode(TCA_U32_ACT, &encode(1, &action.concat())),
        ];
        let request = [
            header(link, 0, INGRESS_HANDLE, FIRST_FOR_ALL_PROTOCOLS),
            kind("u32"),
            encode(TCA_OPTIONS, &options.concat()),
        ];
        self.create(&operation, RTM_NEWTFILTER, &request.concat()).inspect_err(|_| {
            // The first failure is the one to report.
            let _ = self.delete_ingress_redirect(link);
        })
    }

    /// Succeeds if the link has none.
    pub fn delete_ingress_redirect(&self, link: &Link) -> Result<()> {
        let request = [header(link, INGRESS_HANDLE, INGRESS, 0), kind("ingress")].concat();
        self.delete_qdisc(&format!("removing the redirection of link {:?}", link.name), &request)
    }

    /// Drops every frame that the link's own namespace sends over it, and passes those that a bridge forwards to it.
    ///
    /// A frame that was made here has the packet type `PACKET_HOST`. A bridged one keeps the type that it arrived with,
    /// which is another. The filter outlasts a new name, MAC address or controller, but not a move to another namespace.
    pub fn silence(&self, link: &Link) -> Result<()> {
        let operation =
            format!("silencing link {:?}, which needs the kernel modules sch_ingress and cls_bpf", link.name);
        self.create(&operation, RTM_NEWQDISC, &[header(link, INGRESS_HANDLE, INGRESS, 0), kind("clsact")].concat())?;
        // Classic BPF, which unlike eBPF may be loaded wherever a filter may be added.
        let instruction = |code: u32, skip_if_false: u8, constant: u32| {
            [&(code as u16).to_ne_bytes()[..], &[0, skip_if_false], &constant.to_ne_bytes()].concat()
        };
        let program = [
            instruction(BPF_LD | BPF_W | BPF_ABS, 0, (SKF_AD_OFF + SKF_AD_PKTTYPE) as u32),
            instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, PACKET_HOST),
            instruction(BPF_RET | BPF_K, 0, TC_ACT_SHOT),
            instruction(BPF_RET | BPF_K, 0, TC_ACT_UNSPEC),
        ];
        let options = [
            encode(TCA_BPF_OPS_LEN, &(program.len() as u16).to_ne_bytes()),
            encode(TCA_BPF_OPS, &program.concat()),
            encode(TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
        ];
        self.create(
            &operation,
            RTM_NEWTFILTER,
            &[silence_filter(link), encode(TCA_OPTIONS, &options.concat())].concat(),
        )
    }

    pub fn is_silenced(&self, link: &Link) -> Result<bool> {
        let operation = format!("listing the filters of link {:?}", link.name);
        let filters = self.socket().dump(&operation, RTM_GETTFILTER, &header(link, 0, EGRESS, 0))?;
        Ok(filters.iter().any(|filter| array(filter, 8) == Some(SILENCE_HANDLE.to_ne_bytes())))
    }

    /// Undoes [`Self::silence`].
    pub fn unsilence(&self, link: &Link) -> Result<()> {
        let operation = format!("letting link {:?} send again", link.name);
        self.socket().request(&operation, RTM_DELTFILTER, 0, &silence_filter(link)).map(drop)
    }

    fn create(&self, operation: &str, message_type: u16, request: &[u8]) -> Result<()> {
        self.socket().request(operation, message_type, NLM_F_CREATE | NLM_F_EXCL, request).map(drop)
    }

    /// `EINVAL` is the answer when the qdisc in that place has another handle or kind, and so is not ours.
    fn delete_qdisc(&self, operation: &str, request: &[u8]) -> Result<()> {
        let deleted = self.socket().request(operation, RTM_DELQDISC, 0, request).map(drop);
        ignore_errors(deleted, &[Errno::ENOENT, Errno::EINVAL, Errno::ENODEV])
    }
}

fn header(link: &Link, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    words(&[0, link.index, handle, parent, info])
}

fn silence_filter(link: &Link) -> Vec<u8> {
    [header(link, SILENCE_HANDLE, EGRESS, FIRST_FOR_ALL_PROTOCOLS), kind("bpf")].concat()
}

fn kind(name: &str) -> Vec<u8> {
    encode(TCA_KIND, format!("{name}\0").as_bytes())
}

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bucket(bytes_per_second: u64, burst_bytes: u32) -> TokenBucket {
        TokenBucket { bytes_per_second, burst_bytes, queue_bytes: burst_bytes }
    }

    #[test]
    fn a_burst_of_one_second_is_15_625_000_ticks() {
        assert_eq!(bucket(125_000, 125_000).burst_ticks(), Some(15_625_000));
    }

    #[test]
    fn a_burst_too_long_or_short_for_ticks_is_sent_in_bytes() {
        for bucket in [
            bucket(125_000, u32::MAX / 8),
            bucket(50_000_000_000, 2000),
            bucket(1_250_000_000, 2000),
            bucket(125, 2000),
        ] {
            assert_eq!(find(&bucket.options(), &[TCA_TBF_BURST]), Some(&bucket.burst_bytes.to_ne_bytes()[..]));
            assert!(bucket.is_described_by(&bucket.options()));
        }
    }
}
