//! The config of `sbr`.

use serde::Deserialize;

use crate::config::Config;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Sbr {
    pub table: Option<u32>,
}

impl Config for Sbr {}
