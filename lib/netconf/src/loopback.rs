//! The config of `loopback`, which has no keys of its own.

use serde::Deserialize;

use crate::config::Config;

#[derive(Deserialize)]
pub struct Loopback {}

impl Config for Loopback {}
