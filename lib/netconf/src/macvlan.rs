//! The config of `macvlan`.

use braid_cni::{Error, Mac, Result, quote};
use serde::Deserialize;

use crate::config::{Config, MacRequest, choice};
use crate::master::{Master, SharedLinks};

const MODES: [(&str, Mode); 4] =
    [("bridge", Mode::Bridge), ("private", Mode::Private), ("vepa", Mode::Vepa), ("passthru", Mode::Passthrough)];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Macvlan {
    pub master: Master,
    mode: String,
    pub mtu: u32,
    #[serde(deserialize_with = "Mac::optional")]
    pub mac: Option<Mac>,
    pub bcqueuelen: u32,
    pub link_in_container: bool,
    vlan_id: u16,
    node_access: bool,
    pub runtime_config: MacRequest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Bridge,
    Private,
    Vepa,
    Passthrough,
}

impl Macvlan {
    pub fn mode(&self) -> Result<Mode> {
        choice("mode", &self.mode, &MODES)
    }

    pub fn shared_links(&self) -> SharedLinks {
        SharedLinks::new(self.vlan_id, self.node_access)
    }
}

impl Config for Macvlan {
    fn validate(&self) -> Result<()> {
        if self.mode()? != Mode::Bridge && self.node_access {
            let mode = quote(&self.mode);
            return Err(Error::config(format!("nodeAccess needs mode \"bridge\", not {mode}; change either key")));
        }
        self.shared_links().validate(self.link_in_container)
    }
}
