//! The config of `vlan`.

use braid_cni::{Error, Result};
use serde::Deserialize;

use crate::config::Config;
use crate::master::Master;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Vlan {
    pub master: Master,
    pub vlan_id: u16,
    pub mtu: u32,
    pub link_in_container: bool,
}

impl Config for Vlan {
    fn validate(&self) -> Result<()> {
        if self.master.is_unset() {
            return Err(Error::config("master is missing; name the link that carries the VLAN"));
        }
        if self.vlan_id > 4094 {
            return Err(Error::config(format!("vlanId {} is outside 0 to 4094", self.vlan_id)));
        }
        Ok(())
    }
}
