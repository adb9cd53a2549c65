//! The plugins that choose addresses.

mod fixed;
mod host_local;

use std::net::IpAddr;

use braid_cni::{Code, Error, Result, Version};
use serde::Deserialize;

pub(crate) use self::fixed::{Static, StaticConfig};
pub(crate) use self::host_local::{HostLocal, HostLocalConfig};

/// `args.cni`, where a pod asks for addresses.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Requests {
    ips: Vec<String>,
}

/// A result before 0.3.0 has room for one address of each family, and would drop the others silently.
fn check_version(version: Version, addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.partition(IpAddr::is_ipv4);
    if version < Version::V0_3_0 && v4.len().max(v6.len()) > 1 {
        let message = format!("cniVersion {version} cannot report two addresses of one family; use 0.3.1 or later");
        return Err(Error::new(Code::INCOMPATIBLE_VERSION, message));
    }
    Ok(())
}
