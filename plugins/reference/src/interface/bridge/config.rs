//! The keys of `bridge`.

use braid_cni::{Error, Result, names};
use braid_netlink::PortVlan;
use serde::Deserialize;

use crate::config::{Args, Config, MacRequest};
use crate::netfilter::Backend;

const LAST_VLAN: u16 = 4094;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Bridge {
    bridge: Option<String>,
    is_gateway: bool,
    pub(super) is_default_gateway: bool,
    pub(super) force_address: bool,
    pub(super) ip_masq: bool,
    pub(super) ip_masq_backend: Option<Backend>,
    pub(super) mtu: u32,
    pub(super) hairpin_mode: bool,
    pub(super) promisc_mode: bool,
    pub(super) vlan: u16,
    vlan_trunk: Vec<Trunk>,
    pub(super) preserve_default_vlan: bool,
    pub(super) macspoofchk: bool,
    pub(super) enabledad: bool,
    pub(super) disable_container_interface: bool,
    pub(super) port_isolation: bool,
    pub(super) args: Args<MacRequest>,
    pub(super) runtime_config: MacRequest,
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

impl Bridge {
    pub(super) fn name(&self) -> &str {
        self.bridge.as_deref().unwrap_or("cni0")
    }

    pub(super) fn is_gateway(&self) -> bool {
        self.is_gateway || self.is_default_gateway
    }

    /// The link that holds the gateway's address when pods are in a VLAN.
    pub(super) fn vlan_gateway(&self) -> Option<String> {
        (self.vlan != 0 && self.is_gateway()).then(|| format!("{}.{}", self.name(), self.vlan))
    }

    /// The VLANs of a pod's port. The native one is last, so that it stays untagged even if the trunk lists it.
    pub(super) fn port_vlans(&self) -> Result<Vec<PortVlan>> {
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
