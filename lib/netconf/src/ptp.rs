//! The config of `ptp`.

use serde::Deserialize;

use crate::config::Config;
use crate::netfilter::Backend;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ptp {
    pub ip_masq: bool,
    pub ip_masq_backend: Option<Backend>,
    pub mtu: u32,
}

impl Config for Ptp {}
