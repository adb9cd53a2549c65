//! What one ADD adds to the network's config, and the result that it gives.

use std::net::IpAddr;

use braid_cni::{Args, CniResult, Code, Error, IpConfig, Result, json};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{Keys, Network, lenient};

pub const KNOWN_ARGS: &[&str] =
    &["IP", "GATEWAY", "K8S_POD_NAME", "K8S_POD_NAMESPACE", "K8S_POD_INFRA_CONTAINER_ID", "K8S_POD_UID"];

#[derive(Debug)]
pub struct Request {
    /// For each range, the address that the pod asks for.
    pub wanted: Vec<Option<IpAddr>>,
    gateway: Option<IpAddr>,
    /// Everything but the allocated addresses.
    fixed: CniResult,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Passed {
    runtime_config: Ips,
    args: Conventions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conventions {
    cni: Ips,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ips {
    ips: Vec<String>,
}

impl Request {
    pub fn new(keys: &Keys, network: &Network, config: &Value, args: &Args) -> Result<Self> {
        let mut ips = Vec::new();
        for (n, fixed) in keys.addresses.iter().enumerate() {
            let address = lenient::cidr(&fixed.address).map_err(|e| e.within(format_args!("ipam.addresses[{n}]")))?;
            ips.push(IpConfig { interface: None, address, gateway: fixed.gateway });
        }
        let mut wanted = vec![None; network.ranges.len()];
        if network.by_ordinal && !requested(config, args)?.is_empty() {
            return Err(Error::config("the pod's \"ips\" and ipam.by_ordinal each choose its address; remove one"));
        }
        if keys.reserve_requested_ips == Some(true) {
            wanted = place_in_ranges(network, &requested(config, args)?)?;
        } else {
            for text in items(args, "IP") {
                let address = lenient::cidr(text).map_err(|error| bad_argument(error, "IP"))?;
                ips.push(IpConfig { interface: None, address, gateway: None });
            }
        }
        for text in items(args, "GATEWAY") {
            let gateway = lenient::addr(text).map_err(|error| bad_argument(error, "GATEWAY"))?;
            ips.iter_mut().filter(|ip| ip.address.contains(&gateway)).for_each(|ip| ip.gateway = Some(gateway));
        }
        if network.ranges.is_empty() && ips.is_empty() {
            return Err(Error::config(
                "ipam.range is missing; give a CIDR there or in ipam.ipRanges (\"subnet\" and \"ranges\" are host-local's keys)",
            ));
        }
        let fixed = CniResult { interfaces: Vec::new(), ips, routes: keys.routes.clone(), dns: keys.dns.clone() };
        Ok(Self { wanted, gateway: keys.gateway()?, fixed })
    }

    /// Results before 0.3.0 have room for one address of each family.
    pub fn check_fits_legacy_result(&self) -> Result<()> {
        let ipv4 = self.fixed.ips.iter().filter(|ip| ip.address.addr().is_ipv4()).count();
        if ipv4 > 1 || self.fixed.ips.len() - ipv4 > 1 {
            let message = "two fixed addresses of one family need cniVersion 0.3.0 or later";
            return Err(Error::new(Code::INCOMPATIBLE_VERSION, message));
        }
        Ok(())
    }

    pub fn result(&self, allocated: &[IpNet]) -> CniResult {
        let configure = |&address: &IpNet| {
            let gateway = self.gateway.filter(|gateway| gateway.is_ipv4() == address.addr().is_ipv4());
            IpConfig { interface: None, address, gateway }
        };
        let ips = allocated.iter().map(configure).chain(self.fixed.ips.iter().cloned()).collect();
        CniResult { ips, ..self.fixed.clone() }
    }
}

fn items<'a>(args: &'a Args, key: &str) -> impl Iterator<Item = &'a str> {
    args.get(key).into_iter().flat_map(|list| list.split(',')).map(str::trim)
}

fn bad_argument(error: Error, key: &str) -> Error {
    Error { code: Code::INVALID_ENVIRONMENT, ..error }.within(format_args!("{key} in CNI_ARGS"))
}

/// Multus passes the same list in two ways, so repeats count once. A prefix length is dropped: the range's applies.
pub(super) fn requested(config: &Value, args: &Args) -> Result<Vec<IpAddr>> {
    let passed: Passed = json::decode(config)?;
    let listed = passed.runtime_config.ips.iter().chain(&passed.args.cni.ips).map(String::as_str);
    let mut addresses = Vec::new();
    for text in listed.chain(items(args, "IP")) {
        let address = lenient::cidr(text).map(|net| net.addr()).or_else(|_| lenient::addr(text));
        let address = address.map_err(|error| error.within("the pod's \"ips\""))?;
        if !addresses.contains(&address) {
            addresses.push(address);
        }
        if addresses.len() > super::MAX_RANGES + 1 {
            break;
        }
    }
    Ok(addresses)
}

fn place_in_ranges(network: &Network, addresses: &[IpAddr]) -> Result<Vec<Option<IpAddr>>> {
    let mut wanted = vec![None; network.ranges.len()];
    for &address in addresses {
        let issuing = |(n, range): (usize, &super::Range)| range.issues(address).then_some(n);
        let candidates: Vec<_> = network.ranges.iter().enumerate().filter_map(issuing).collect();
        let Some(&place) = candidates.iter().find(|&&n| wanted[n].is_none()) else {
            let covering = network.ranges.iter().find(|range| range.subnet().contains(&address));
            return Err(Error::config(match covering {
                Some(range) if !candidates.is_empty() => {
                    format!("requested address {address} is a second one from range {range}, which gives each pod one")
                }
                Some(range) => {
                    format!("requested address {address} is excluded, the gateway or out of bounds in range {range}")
                }
                None => format!("requested address {address} is in no range of network {}", network.name),
            }));
        };
        wanted[place] = Some(address);
    }
    Ok(wanted)
}
