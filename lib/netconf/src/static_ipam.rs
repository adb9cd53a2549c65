//! The config of `static`.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use braid_cni::{Dns, IpConfig, Result, Route, ip};
use ipnet::IpNet;
use serde::Deserialize;

use crate::config::{Args, Config, IpRequest};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StaticConfig {
    pub ipam: Section,
    #[serde(default)]
    args: Args<IpRequest>,
    #[serde(default)]
    runtime_config: IpRequest,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Section {
    addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub dns: Dns,
}

#[derive(Deserialize)]
struct Address {
    #[serde(deserialize_with = "ip::cidr")]
    address: IpNet,
    #[serde(default, deserialize_with = "ip::optional_addr")]
    gateway: Option<IpAddr>,
}

impl Config for StaticConfig {}

impl StaticConfig {
    pub(crate) fn issued(&self) -> Vec<RangeInclusive<IpAddr>> {
        self.ipam.addresses.iter().map(|item| item.address.addr()..=item.address.addr()).collect()
    }

    /// Each address's subnet and gateway.
    pub(crate) fn subnets(&self) -> Vec<(IpNet, Option<IpAddr>)> {
        self.ipam.addresses.iter().map(|item| (item.address.trunc(), item.gateway)).collect()
    }

    pub fn addresses(&self, args: &braid_cni::Args) -> Result<Vec<IpConfig>> {
        let entry = |address, gateway| IpConfig { interface: None, address, gateway };
        for (key, requested) in [("runtimeConfig.ips", &self.runtime_config.ips), ("args.cni.ips", &self.args.cni.ips)]
        {
            if !requested.is_empty() {
                let parsed = requested.iter().map(|text| Ok(entry(ip::parse_cidr(text)?, None)));
                return parsed.collect::<Result<_>>().map_err(|error| error.within(format_args!("in {key}")));
            }
        }
        let items = |key| args.get(key).into_iter().flat_map(|list| list.split(',')).map(str::trim);
        let gateways: Vec<_> =
            items("GATEWAY").map(ip::parse_addr).collect::<Result<_>>().map_err(|e| e.within("GATEWAY in CNI_ARGS"))?;
        let mut addresses: Vec<_> = self.ipam.addresses.iter().map(|item| entry(item.address, item.gateway)).collect();
        for text in items("IP") {
            let address = ip::parse_cidr(text).map_err(|error| error.within("IP in CNI_ARGS"))?;
            addresses.push(entry(address, gateways.iter().copied().rfind(|gateway| address.contains(gateway))));
        }
        Ok(addresses)
    }
}
