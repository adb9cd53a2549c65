//! The config of `host-local`.

mod range;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use braid_cni::{Call, Error, Result, Route, ip};
use ipnet::IpNet;
use serde::Deserialize;

use self::range::RangeKeys;
pub use self::range::RangeSet;
use crate::config::{Args, Config, IpRequest, key_or_default};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostLocalConfig {
    pub ipam: Section,
    #[serde(default)]
    args: Args<IpRequest>,
    #[serde(default)]
    runtime_config: RuntimeConfig,
    #[serde(default)]
    capabilities: Capabilities,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Section {
    ranges: Vec<Vec<RangeKeys>>,
    #[serde(deserialize_with = "ip::optional_cidr")]
    subnet: Option<IpNet>,
    #[serde(deserialize_with = "ip::optional_addr")]
    range_start: Option<IpAddr>,
    #[serde(deserialize_with = "ip::optional_addr")]
    range_end: Option<IpAddr>,
    #[serde(deserialize_with = "ip::optional_addr")]
    gateway: Option<IpAddr>,
    pub routes: Vec<Route>,
    pub resolv_conf: String,
    /// Read by [`directory`]. It is here so that a wrong type or a misspelling is noticed.
    #[serde(rename = "dataDir")]
    _data_dir: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RuntimeConfig {
    ip_ranges: Vec<Vec<RangeKeys>>,
    ips: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Capabilities {
    ip_ranges: bool,
}

impl HostLocalConfig {
    /// The order fixes each set's index, which names its cursor file.
    pub fn sets(&self) -> Result<Vec<RangeSet>> {
        let Section { subnet, range_start, range_end, gateway, .. } = self.ipam;
        let direct = subnet.map(|subnet| vec![RangeKeys { subnet, range_start, range_end, gateway }]);
        RangeSet::all(&[&self.runtime_config.ip_ranges[..], direct.as_slice(), &self.ipam.ranges].concat())
    }

    pub(crate) fn issued(&self) -> Vec<RangeInclusive<IpAddr>> {
        self.sets().unwrap_or_default().iter().flat_map(RangeSet::bounds).collect()
    }

    /// Each range's subnet and gateway.
    pub(crate) fn subnets(&self) -> Vec<(IpNet, Option<IpAddr>)> {
        self.sets().unwrap_or_default().iter().flat_map(RangeSet::subnets).collect()
    }

    pub fn requests(&self, call: &Call) -> Result<Vec<IpAddr>> {
        let args = call.args(&["IP"])?;
        let listed = self.args.cni.ips.iter().chain(&self.runtime_config.ips).map(String::as_str);
        let parse = |text: &str| {
            if text.contains('/') { ip::parse_cidr(text).map(|net| net.addr()) } else { ip::parse_addr(text) }
        };
        let mut requests = Vec::new();
        for address in args.get("IP").into_iter().chain(listed).map(parse) {
            let address = address.map_err(|error| error.within("a requested address"))?;
            if !requests.contains(&address) {
                requests.push(address);
            }
        }
        Ok(requests)
    }
}

impl Config for HostLocalConfig {
    fn validate(&self) -> Result<()> {
        if self.sets()?.is_empty() && !self.capabilities.ip_ranges { Err(no_ranges()) } else { Ok(()) }
    }
}

fn no_ranges() -> Error {
    Error::config("there is no range to allocate from; set ipam.subnet or ipam.ranges")
}

pub fn directory(call: &Call) -> PathBuf {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Location {
        data_dir: String,
    }
    let Location { data_dir } = key_or_default(call, "ipam");
    Path::new(if data_dir.is_empty() { "/var/lib/cni/networks" } else { &data_dir }).join(&call.network)
}

/// Gives each set the request that lies in it.
pub fn assign_requests(sets: &[RangeSet], requests: Vec<IpAddr>) -> Result<Vec<Option<IpAddr>>> {
    if sets.is_empty() {
        return Err(no_ranges());
    }
    let mut by_set = vec![None; sets.len()];
    for address in requests {
        let fault = match sets.iter().position(|set| set.describe(address).is_some()) {
            None => "is in none of the network's ranges".to_owned(),
            Some(index) if sets[index].is_gateway(address) => "is the gateway".to_owned(),
            Some(index) => match by_set[index].replace(address) {
                Some(earlier) => format!("and {earlier} are in the same set of ranges, which gives one address"),
                None => continue,
            },
        };
        return Err(Error::config(format!("requested address {address} {fault}")));
    }
    Ok(by_set)
}
