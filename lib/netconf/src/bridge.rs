//! The config of `bridge`.

use std::ops::RangeInclusive;

use braid_cni::{Error, Result, names};
use serde::Deserialize;

use crate::config::{Args, Config, MacRequest};
use crate::netfilter::Backend;

const LAST_VLAN: u16 = 4094;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bridge {
    bridge: Option<String>,
    is_gateway: bool,
    pub is_default_gateway: bool,
    pub force_address: bool,
    pub ip_masq: bool,
    pub ip_masq_backend: Option<Backend>,
    pub mtu: u32,
    pub hairpin_mode: bool,
    pub promisc_mode: bool,
    pub vlan: u16,
    vlan_trunk: Vec<Trunk>,
    pub preserve_default_vlan: bool,
    pub macspoofchk: bool,
    pub enabledad: bool,
    pub disable_container_interface: bool,
    pub port_isolation: bool,
    pub args: Args<MacRequest>,
    pub runtime_config: MacRequest,
    ipam: IpamType,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Trunk {
    id: Option<u16>,
    #[serde(rename = "minID")]
    min_id: Option<u16>,
    #[serde(rename = "maxID")]
    max_id: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpamType {
    r#type: String,
}

/// A port's membership of VLANs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortVlan {
    /// The VLAN of the port's untagged frames, in both directions.
    Native(u16),
    Tagged(RangeInclusive<u16>),
}

impl Bridge {
    pub fn name(&self) -> &str {
        self.bridge.as_deref().unwrap_or("cni0")
    }

    pub fn is_gateway(&self) -> bool {
        self.is_gateway || self.is_default_gateway
    }

    /// The link that holds the gateway's address when pods are in a VLAN.
    pub fn vlan_gateway(&self) -> Option<String> {
        (self.vlan != 0 && self.is_gateway()).then(|| format!("{}.{}", self.name(), self.vlan))
    }

    /// The VLANs of a pod's port. The native one is last, so that it stays untagged even if the trunk lists it.
    pub fn port_vlans(&self) -> Result<Vec<PortVlan>> {
        let mut vlans = Vec::new();
        for (index, trunk) in self.vlan_trunk.iter().enumerate() {
            let fault = |fault: &str| Err(Error::config(format!("vlanTrunk[{index}] {fault}")));
            if trunk.min_id.is_some() != trunk.max_id.is_some() {
                return fault("needs both minID and maxID, or neither");
            }
            for (first, last) in trunk.min_id.zip(trunk.max_id).into_iter().chain(trunk.id.zip(trunk.id)) {
                if first > last {
                    return fault("has a minID above its maxID");
                }
                if first == 0 || last > LAST_VLAN {
                    return fault("has an id outside 1 to 4094");
                }
                vlans.push(PortVlan::Tagged(first..=last));
            }
        }
        match self.vlan {
            0 if vlans.is_empty() => {}
            0 => vlans.push(PortVlan::Native(1)),
            id @ ..=LAST_VLAN => vlans.push(PortVlan::Native(id)),
            id => return Err(Error::config(format!("vlan {id} is outside 0 to 4094"))),
        }
        Ok(vlans)
    }
}

impl Config for Bridge {
    fn validate(&self) -> Result<()> {
        let check_name = |name: &str, key| names::check_interface(name).map_err(|e| Error::config(e.within(key)));
        check_name(self.name(), "in \"bridge\"")?;
        let has_ipam = !self.ipam.r#type.is_empty();
        if let Some(name) = self.vlan_gateway().filter(|_| has_ipam) {
            check_name(&name, "the VLAN's gateway link; shorten \"bridge\"")?;
        }
        if self.hairpin_mode && self.promisc_mode {
            return Err(Error::config("hairpinMode and promiscMode are both set; choose one"));
        }
        if self.disable_container_interface && has_ipam {
            return Err(Error::config("disableContainerInterface keeps the link down, so it cannot be used with ipam"));
        }
        self.port_vlans().map(drop)
    }
}
