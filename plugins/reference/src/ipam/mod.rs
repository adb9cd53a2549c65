//! The plugins that choose addresses.

mod host_local;
mod static_ipam;

use std::net::IpAddr;

use braid_cni::ipam::Ipam;
use braid_cni::{Call, Code, Error, Result, Version};

pub(crate) use self::host_local::HostLocal;
pub(crate) use self::static_ipam::Static;

/// The IPAM plugin that the call's config names.
pub(crate) fn of(call: &Call) -> Result<Option<Ipam<'_>>> {
    Ok(Ipam::of(call)?.map(|ipam| ipam.preferring(&[("host-local", &HostLocal), ("static", &Static)])))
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
