//! The config of `vrf`.

use braid_cni::{Error, Result, names};
use serde::Deserialize;

use crate::config::Config;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Vrf {
    pub vrfname: String,
    pub table: u32,
}

impl Config for Vrf {
    fn validate(&self) -> Result<()> {
        names::check_interface(&self.vrfname).map_err(|error| Error::config(error.within("in \"vrfname\"")))
    }
}
