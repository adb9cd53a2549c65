//! The config of `bond`.

use braid_cni::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Config, choice};

const MODES: [(&str, u8); 7] = [
    ("balance-rr", 0),
    ("active-backup", 1),
    ("balance-xor", 2),
    ("broadcast", 3),
    ("802.3ad", 4),
    ("balance-tlb", 5),
    ("balance-alb", 6),
];

const HASH_POLICIES: [(&str, u8); 6] =
    [("layer2", 0), ("layer3+4", 1), ("layer2+3", 2), ("encap2+3", 3), ("encap3+4", 4), ("vlan+srcmac", 5)];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bond {
    mode: String,
    /// Documented as a number, but upstream reads only a string. Both are taken.
    miimon: Value,
    pub mtu: u32,
    fail_over_mac: u8,
    pub links: Vec<Port>,
    pub links_in_container: bool,
    all_slaves_active: Option<u8>,
    tlb_dynamic_lb: Option<u8>,
    xmit_hash_policy: Option<String>,
}

#[derive(Deserialize)]
pub struct Port {
    pub name: String,
}

/// A bond's checked options, by the kernel's numbers. `None` leaves the kernel's default.
pub struct Options {
    pub mode: u8,
    pub miimon_ms: u32,
    pub fail_over_mac: u8,
    pub all_ports_active: Option<bool>,
    pub tlb_dynamic_lb: Option<bool>,
    pub xmit_hash_policy: Option<u8>,
}

impl Bond {
    pub fn options(&self) -> Result<Options> {
        if self.mode.is_empty() {
            return Err(Error::config("mode is missing; choose one such as active-backup or 802.3ad"));
        }
        if self.tlb_dynamic_lb.is_some() && !matches!(self.mode.as_str(), "balance-tlb" | "balance-alb") {
            return Err(Error::config("tlbDynamicLb needs mode balance-tlb or balance-alb"));
        }
        if self.fail_over_mac > 2 {
            return Err(Error::config(format!("failOverMac {} is not 0, 1 or 2", self.fail_over_mac)));
        }
        let switch = |key, value: Option<u8>| match value {
            Some(other @ 2..) => Err(Error::config(format!("{key} {other} is not 0 or 1"))),
            _ => Ok(value.map(|value| value == 1)),
        };
        let miimon = self.miimon.as_str().map_or_else(|| self.miimon.to_string(), str::to_owned);
        let hash_policy = |name: &String| choice("xmitHashPolicy", name, &HASH_POLICIES);
        Ok(Options {
            mode: choice("mode", &self.mode, &MODES)?,
            miimon_ms: miimon.parse().map_err(|_| Error::config("miimon must be milliseconds, such as \"100\""))?,
            fail_over_mac: self.fail_over_mac,
            all_ports_active: switch("allSlavesActive", self.all_slaves_active)?,
            tlb_dynamic_lb: switch("tlbDynamicLb", self.tlb_dynamic_lb)?,
            xmit_hash_policy: self.xmit_hash_policy.as_ref().map(hash_policy).transpose()?,
        })
    }
}

impl Config for Bond {
    fn validate(&self) -> Result<()> {
        let distinct: std::collections::BTreeSet<_> = self.links.iter().map(|port| &port.name).collect();
        if distinct.len() < 2 || distinct.len() < self.links.len() {
            return Err(Error::config("links must list two or more different links, each as {\"name\": \"net1\"}"));
        }
        self.options().map(drop)
    }
}
