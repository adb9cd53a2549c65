//! What `who` is asked about.

use std::fmt;
use std::net::IpAddr;

use clap::Args;
use ipnet::IpNet;
use serde::{Serialize, Serializer};

const EXPECTED: &str = "expected an address such as 192.0.2.7, a range such as 192.0.2.0/24 or 192.0.2.10-192.0.2.19, \
                        or a network as [NAMESPACE/]NAME";

#[derive(Debug, Args)]
pub(crate) struct Query {
    /// An address, a subnet, a range as FIRST-LAST, or a network as [NAMESPACE/]NAME
    #[arg(value_parser = Subject::parse, value_name = "ADDRESS|RANGE|NETWORK")]
    pub(super) subject: Subject,
    /// Only in networks with this ipam.network_name; "" means those with none
    #[arg(long, value_name = "NAME")]
    pub(super) network_name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Subject {
    Address(IpAddr),
    Range(Bounds),
    /// A NetworkAttachmentDefinition's name, with or without its namespace.
    Network(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Bounds(IpAddr, IpAddr);

impl Subject {
    /// Addresses are pasted from `ip address` and from events, with a prefix length. Only a subnet has no host bits.
    fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let cidr = |text: &str| text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok();
        if let Some(net) = cidr(text) {
            let is_subnet = net == net.trunc() && net.prefix_len() < net.max_prefix_len();
            let address = Self::Address(net.addr().to_canonical());
            return Ok(if is_subnet { Self::Range(Bounds(net.network(), net.broadcast())) } else { address });
        }
        if let Some((first, last)) = text.split_once('-').and_then(|(first, last)| cidr(first).zip(cidr(last))) {
            let (first, last) = (first.addr(), last.addr());
            let is_range = first <= last && first.is_ipv4() == last.is_ipv4();
            return is_range.then_some(Self::Range(Bounds(first, last))).ok_or("a range goes upwards, in one family");
        }
        let is_name = |part: &str| {
            !part.is_empty() && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
        };
        let is_mistyped_address = text.contains('.') && !text.contains(|c: char| c.is_ascii_lowercase());
        (text.splitn(2, '/').all(is_name) && !is_mistyped_address)
            .then(|| Self::Network(text.to_owned()))
            .ok_or(EXPECTED)
    }

    pub(super) fn contains(&self, address: IpAddr) -> bool {
        match self {
            Self::Address(asked) => *asked == address,
            Self::Range(Bounds(first, last)) => (*first..=*last).contains(&address),
            Self::Network(_) => false,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Range(Bounds(first, last)) => write!(f, "an address from {first} to {last}"),
            Self::Network(name) => write!(f, "an address of network {name}"),
        }
    }
}

impl Serialize for Bounds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}-{}", self.0, self.1))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_address_a_range_and_a_network_are_told_apart() {
        for (text, expected) in [
            ("10.0.0.7/24", json!({"address": "10.0.0.7"})),
            ("10.0.0.0/32", json!({"address": "10.0.0.0"})),
            ("::ffff:10.0.0.7", json!({"address": "10.0.0.7"})),
            ("10.0.0.0/24", json!({"range": "10.0.0.0-10.0.0.255"})),
            ("fd00::5-fd00::9/64", json!({"range": "fd00::5-fd00::9"})),
            ("ops/vlan-100", json!({"network": "ops/vlan-100"})),
            ("100", json!({"network": "100"})),
        ] {
            assert_eq!(json!(Subject::parse(text).unwrap()), expected);
        }
        for text in ["", "10.0.0", "10.0.0.0/33", "10.0.0.9-10.0.0.1", "10.0.0.1-::1", "fd00:::1", "a/b/c", "Upper"] {
            assert!(Subject::parse(text).is_err(), "{text}");
        }
    }
}
