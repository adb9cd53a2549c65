//! The config of `portmap`.

use std::net::IpAddr;

use braid_cni::{Error, Result, ip, quote};
use ipnet::IpNet;
use serde::Deserialize;

use crate::config::{Config, choice};
use crate::netfilter::{Backend, check_name};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Portmap {
    pub backend: Option<Backend>,
    snat: Option<bool>,
    pub masq_all: bool,
    pub mark_masq_bit: Option<u8>,
    pub external_set_mark_chain: Option<String>,
    conditions_v4: Vec<String>,
    conditions_v6: Vec<String>,
    pub runtime_config: RuntimeConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuntimeConfig {
    pub port_mappings: Vec<Mapping>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mapping {
    pub host_port: std::num::NonZeroU16,
    pub container_port: std::num::NonZeroU16,
    #[serde(default)]
    pub protocol: Protocol,
    #[serde(default, rename = "hostIP", deserialize_with = "ip::optional_addr")]
    host_ip: Option<IpAddr>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum Protocol {
    Sctp,
    #[default]
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sctp => "sctp",
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

impl TryFrom<String> for Protocol {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let known = [Self::Tcp, Self::Udp, Self::Sctp].map(|protocol| (protocol.name(), protocol));
        choice("protocol", &text.to_ascii_lowercase(), &known)
    }
}

impl Mapping {
    /// The one address of the node that the port is on, if not all.
    pub fn bound_to(&self) -> Option<IpAddr> {
        self.host_ip.filter(|address| !address.is_unspecified())
    }
}

impl Portmap {
    pub fn snat(&self) -> bool {
        self.snat.unwrap_or(true)
    }

    pub fn conditions(&self, target: IpNet) -> &[String] {
        if target.addr().is_ipv6() { &self.conditions_v6 } else { &self.conditions_v4 }
    }

    pub fn mappings_to(&self, target: IpNet) -> impl Iterator<Item = &Mapping> {
        let applies =
            move |mapping: &&Mapping| mapping.host_ip.is_none_or(|ip| ip.is_ipv6() == target.addr().is_ipv6());
        self.runtime_config.port_mappings.iter().filter(applies)
    }

    /// Refuses keys that are written for the other back end.
    pub fn check_syntax(&self, backend: Backend) -> Result<()> {
        let syntax = |words: &[String]| {
            let first = words.first().filter(|word| !word.is_empty())?;
            Some(if first.starts_with(['-', '!']) { Backend::Iptables } else { Backend::Nftables })
        };
        let needs = [
            ("externalSetMarkChain", self.external_set_mark_chain.as_ref().map(|_| Backend::Iptables)),
            ("conditionsV4", syntax(&self.conditions_v4)),
            ("conditionsV6", syntax(&self.conditions_v6)),
        ];
        match needs.iter().find(|(_, needed)| needed.is_some_and(|needed| needed != backend)) {
            Some((key, _)) => {
                let other = if backend == Backend::Iptables { "nftables" } else { "iptables" };
                Err(Error::config(format!("{key} is written for another back end; set \"backend\": \"{other}\"")))
            }
            None => Ok(()),
        }
    }
}

impl Config for Portmap {
    fn validate(&self) -> Result<()> {
        if self.mark_masq_bit.is_some_and(|bit| bit > 31) {
            return Err(Error::config("markMasqBit must be from 0 to 31"));
        }
        if let Some(chain) = &self.external_set_mark_chain {
            if self.mark_masq_bit.is_some() {
                return Err(Error::config("externalSetMarkChain and markMasqBit are both set; choose one"));
            }
            check_name("externalSetMarkChain", chain)?;
        }
        let ends_a_rule = |c: char| c.is_control() || c == ';' || c == '#';
        if let Some(word) = self.conditions_v4.iter().chain(&self.conditions_v6).find(|word| word.contains(ends_a_rule))
        {
            return Err(Error::config(format!("condition {} may not hold \";\", \"#\" or a line break", quote(word))));
        }
        self.backend.map_or(Ok(()), |backend| self.check_syntax(backend))
    }
}
