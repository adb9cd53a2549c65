//! The config of `tuning`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use braid_cni::{Call, Error, Mac, Result, quote};
use serde::Deserialize;

use crate::config::{Args, Config, MacRequest, choose_mac, key_or_default, nonzero};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tuning {
    sysctl: BTreeMap<String, String>,
    #[serde(deserialize_with = "Mac::optional")]
    mac: Option<Mac>,
    promisc: Option<bool>,
    mtu: Option<u32>,
    tx_q_len: Option<u32>,
    allmulti: Option<bool>,
    /// Read by [`data_dir`]. It is here so that a wrong type or a misspelling is noticed.
    #[serde(rename = "dataDir")]
    _data_dir: String,
    args: Args<Option<Box<Tuning>>>,
    runtime_config: MacRequest,
}

/// Values for some of a link's attributes.
#[derive(Debug, Default)]
pub struct Attributes {
    pub mac: Option<Mac>,
    pub promisc: Option<bool>,
    pub mtu: Option<u32>,
    pub allmulti: Option<bool>,
    pub tx_q_len: Option<u32>,
}

impl Tuning {
    pub fn attributes(&self, call: &Call) -> Result<Attributes> {
        let pods = self.args.cni.as_deref().unwrap_or(self);
        let pods_mac = self.args.cni.as_ref().and_then(|pods| pods.mac.clone());
        Ok(Attributes {
            mac: choose_mac(call, &self.mac, &[&self.runtime_config.mac, &pods_mac])?,
            promisc: pods.promisc.or(self.promisc).filter(|on| *on),
            mtu: pods.mtu.or(self.mtu).and_then(nonzero),
            allmulti: pods.allmulti.or(self.allmulti),
            tx_q_len: pods.tx_q_len.or(self.tx_q_len),
        })
    }

    pub fn sysctls(&self) -> BTreeMap<&str, &str> {
        let pods = self.args.cni.iter().flat_map(|pods| &pods.sysctl);
        self.sysctl.iter().chain(pods).map(|(key, value)| (key.as_str(), value.as_str())).collect()
    }
}

impl Config for Tuning {
    fn validate(&self) -> Result<()> {
        self.sysctls().keys().try_for_each(|key| sysctl_path(key, "eth0").map(drop))
    }
}

pub fn data_dir(call: &Call) -> PathBuf {
    Some(key_or_default::<String>(call, "dataDir"))
        .filter(|dir| !dir.is_empty())
        .unwrap_or("/run/cni/tuning".into())
        .into()
}

/// A key's path below `/proc/sys/net`. Every dot becomes a slash, so a key cannot climb out.
pub fn sysctl_path(key: &str, ifname: &str) -> Result<String> {
    let path = key.replace('.', "/").replacen("IFNAME", ifname, 1);
    match path.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>().split_first() {
        Some((&"net", rest)) if !rest.is_empty() => Ok(rest.join("/")),
        _ => Err(Error::config(format!("sysctl {} is not under \"net.\", so it is not the pod's own", quote(key)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_name_keeps_its_dots() {
        assert_eq!(sysctl_path("net.ipv4.conf.IFNAME.arp_filter", "net1.7").unwrap(), "ipv4/conf/net1.7/arp_filter");
    }

    #[test]
    fn no_key_leads_out_of_the_network_settings() {
        assert_eq!(sysctl_path("net/../kernel/hostname", "eth0").unwrap(), "kernel/hostname");
        for key in ["kernel.hostname", "net", "network.x", "../net2/x", ""] {
            assert!(sysctl_path(key, "eth0").is_err(), "{key}");
        }
    }
}
