//! `static`: returns the addresses that it is given.

use braid_cni::{Call, CniResult, Error, IpConfig, Plugin, Result};
use braid_netconf::config::Config;
use braid_netconf::static_ipam::StaticConfig;

use crate::pod::previous_result;

pub(crate) struct Static;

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
