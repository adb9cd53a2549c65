//! The config of `host-device`.

use std::path::{Component, Path};

use braid_cni::{Error, Mac, Result, quote};
use serde::Deserialize;

use crate::config::Config;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostDevice {
    pub device: String,
    #[serde(deserialize_with = "Mac::optional")]
    pub hwaddr: Option<Mac>,
    pub kernelpath: String,
    #[serde(rename = "pciBusID")]
    pub pci_bus_id: String,
    #[serde(rename = "DPDKMode")]
    pub dpdk_mode: bool,
    pub runtime_config: RuntimeConfig,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RuntimeConfig {
    #[serde(rename = "deviceID")]
    pub device_id: String,
}

impl Config for HostDevice {
    fn validate(&self) -> Result<()> {
        for id in [&self.pci_bus_id, &self.runtime_config.device_id] {
            if id.contains('/') || id.starts_with('.') {
                return Err(Error::config(format!("{} is not a device's address such as 0000:03:00.1", quote(id))));
            }
        }
        let climbs = Path::new(&self.kernelpath).components().any(|part| part == Component::ParentDir);
        if !self.kernelpath.is_empty() && (climbs || !self.kernelpath.starts_with("/sys/devices/")) {
            return Err(Error::config(format!("kernelpath {} is not below /sys/devices/", quote(&self.kernelpath))));
        }
        Ok(())
    }
}
