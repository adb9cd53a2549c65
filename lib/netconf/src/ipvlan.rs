//! The config of `ipvlan`.

use braid_cni::Result;
use serde::Deserialize;

use crate::config::{Config, choice};
use crate::master::{Master, SharedLinks};

const MODES: [(&str, Mode); 3] = [("l2", Mode::L2), ("l3", Mode::L3), ("l3s", Mode::L3S)];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ipvlan {
    pub master: Master,
    mode: String,
    pub mtu: u32,
    pub link_in_container: bool,
    vlan_id: u16,
    node_access: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    L2,
    L3,
    L3S,
}

impl Ipvlan {
    pub fn mode(&self) -> Result<Mode> {
        choice("mode", &self.mode, &MODES)
    }

    pub fn shared_links(&self) -> SharedLinks {
        SharedLinks::new(self.vlan_id, self.node_access)
    }
}

impl Config for Ipvlan {
    fn validate(&self) -> Result<()> {
        self.mode()?;
        self.shared_links().validate(self.link_in_container)
    }
}
