//! The config of `dummy`, which has no keys of its own.

use serde::Deserialize;

use crate::config::Config;

#[derive(Deserialize)]
pub struct Dummy {}

impl Config for Dummy {}
