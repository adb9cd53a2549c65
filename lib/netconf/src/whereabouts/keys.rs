//! The keys of the `ipam` object as they are written, and their merge with the flat file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use braid_cni::{Dns, Route, ip};
use serde::Deserialize;

/// Keys that are not here, such as `leader_*` and `etcd_*`, are accepted and have no effect.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Keys {
    pub(super) r#type: String,
    pub(super) range: String,
    pub(super) range_start: String,
    pub(super) range_end: String,
    pub(super) exclude: Vec<String>,
    #[serde(rename = "ipRanges")]
    pub(super) ip_ranges: Vec<RangeKeys>,
    pub(super) gateway: String,
    pub(super) routes: Vec<Route>,
    pub(super) dns: Dns,
    pub(super) addresses: Vec<AddressKeys>,
    pub(super) network_name: String,
    pub(super) enable_overlapping_ranges: Option<bool>,
    pub(super) node_slice_size: String,
    pub(super) storage: String,
    pub(super) sticky: Option<bool>,
    pub(super) reserve_requested_ips: Option<bool>,
    pub(super) by_ordinal: bool,
    pub(super) detect_conflicts: Option<bool>,
    /// It has no effect here, and is read only to say so.
    #[serde(rename = "nodeSelector")]
    pub(super) node_selector: Option<serde::de::IgnoredAny>,
    pub kubernetes: KubernetesKeys,
    pub configuration_path: String,
    pub log_level: String,
    pub log_file: String,
    /// Where the flat file was found.
    #[serde(skip)]
    pub flat_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct RangeKeys {
    pub(super) range: String,
    #[serde(deserialize_with = "ip::optional_addr")]
    pub(super) range_start: Option<IpAddr>,
    #[serde(deserialize_with = "ip::optional_addr")]
    pub(super) range_end: Option<IpAddr>,
    pub(super) exclude: Vec<String>,
    #[serde(rename = "nodeSelector")]
    pub(super) node_selector: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct AddressKeys {
    pub(super) address: String,
    #[serde(deserialize_with = "ip::optional_addr")]
    pub(super) gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct KubernetesKeys {
    pub kubeconfig: String,
}

impl Keys {
    /// Fills in what the network leaves absent or empty.
    pub fn fill_from(&mut self, file: Keys) {
        macro_rules! fill {
            ($($($key:ident).+),+) => {$(if self.$($key).+.is_empty() { self.$($key).+ = file.$($key).+; })+};
        }
        fill!(range, range_start, range_end, exclude, ip_ranges, gateway, routes, addresses, network_name);
        fill!(dns.nameservers, dns.domain, dns.search, dns.options);
        fill!(node_slice_size, kubernetes.kubeconfig, configuration_path, log_level, log_file);
        self.reserve_requested_ips = self.reserve_requested_ips.or(file.reserve_requested_ips);
        // A default for the whole cluster must not break the networks that cannot use it.
        if self.enable_overlapping_ranges != Some(false) {
            fill!(storage);
            self.detect_conflicts = self.detect_conflicts.or(file.detect_conflicts);
            self.sticky = self.sticky.or(file.sticky.filter(|_| self.node_slice_size.is_empty()));
        }
    }
}
