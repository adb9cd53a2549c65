//! The config of `macvlan`.

use braid_cni::{Mac, Result};
use serde::Deserialize;

use crate::config::{Config, MacRequest, choice};
use crate::master::Master;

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
}

impl Config for Macvlan {
    fn validate(&self) -> Result<()> {
        self.mode().map(drop)
    }
}
