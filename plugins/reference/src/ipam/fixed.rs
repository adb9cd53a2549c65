//! `static`: returns the addresses that it is given.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use braid_cni::{Call, CniResult, Dns, Error, IpConfig, Plugin, Result, Route, ip};
use ipnet::IpNet;
use serde::Deserialize;

use super::Requests;
use crate::config::{Args, Config};
use crate::pod::previous_result;

pub(crate) struct Static;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StaticConfig {
    ipam: Section,
    #[serde(default)]
    args: Args<Requests>,
    #[serde(default)]
    runtime_config: Requests,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    addresses: Vec<Address>,
    routes: Vec<Route>,
    dns: Dns,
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

    fn addresses(&self, args: &braid_cni::Args) -> Result<Vec<IpConfig>> {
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

impl Plugin for Static {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let config = StaticConfig::read(call)?;
        let ips = config.addresses(&call.args(&["IP", "GATEWAY"])?)?;
        super::check_version(call.version, ips.iter().map(|ip| ip.address.addr()))?;
        Ok(CniResult { interfaces: Vec::new(), ips, routes: config.ipam.routes, dns: config.ipam.dns })
    }

    fn check(&self, call: &Call) -> Result<()> {
        let result = previous_result(call)?;
        for IpConfig { address, gateway, .. } in self.add(call)?.ips {
            // Where no gateway was given, `bridge` may have filled one in.
            if !result.ips.iter().any(|ip| ip.address == address && (gateway.is_none() || ip.gateway == gateway)) {
                return Err(Error::other(format!(
                    "address {address} is missing from prevResult, or has another gateway"
                )));
            }
        }
        Ok(())
    }

    /// It holds nothing.
    fn del(&self, _call: &Call) -> Result<()> {
        Ok(())
    }

    fn gc(&self, _call: &Call) -> Result<()> {
        Ok(())
    }

    fn status(&self, _call: &Call) -> Result<()> {
        Ok(())
    }
}
