//! The config of `tap`.

use braid_cni::Mac;
use serde::Deserialize;

use crate::config::{Config, MacRequest};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tap {
    #[serde(deserialize_with = "Mac::optional")]
    pub mac: Option<Mac>,
    pub mtu: u32,
    pub multi_queue: bool,
    pub owner: Option<u32>,
    pub group: Option<u32>,
    pub selinux_context: String,
    pub bridge: String,
    pub runtime_config: MacRequest,
}

impl Config for Tap {}
