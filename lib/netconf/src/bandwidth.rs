//! The config of `bandwidth`.

use braid_cni::{Error, Result};
use serde::Deserialize;

use crate::config::Config;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bandwidth {
    ingress_rate: Option<u64>,
    ingress_burst: Option<u64>,
    egress_rate: Option<u64>,
    egress_burst: Option<u64>,
    runtime_config: RuntimeConfig,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RuntimeConfig {
    bandwidth: Option<Box<Bandwidth>>,
}

/// A rate and its burst, as the config gives them.
#[derive(Clone, Copy)]
pub struct Limit {
    pub bytes_per_second: u64,
    pub burst_bits: u64,
}

impl Bandwidth {
    /// The limits towards the pod and from it. A pod's own count only if the network sets none.
    pub fn limits(&self) -> Result<(Option<Limit>, Option<Limit>)> {
        let own = [self.ingress_rate, self.ingress_burst, self.egress_rate, self.egress_burst];
        let keys = self.runtime_config.bandwidth.as_deref().filter(|_| own == [None; 4]).unwrap_or(self);
        let ingress = Limit::new("ingress", keys.ingress_rate.unwrap_or(0), keys.ingress_burst.unwrap_or(0))?;
        Ok((ingress, Limit::new("egress", keys.egress_rate.unwrap_or(0), keys.egress_burst.unwrap_or(0))?))
    }
}

impl Limit {
    pub fn new(direction: &str, bits_per_second: u64, burst_bits: u64) -> Result<Option<Self>> {
        if (bits_per_second, burst_bits) == (0, 0) {
            return Ok(None);
        }
        if bits_per_second < 8 || burst_bits < 8 {
            let message = format!("{direction}Rate and {direction}Burst must both be set, to 8 bits or more");
            return Err(Error::config(message));
        }
        if burst_bits / 8 >= u64::from(u32::MAX) {
            return Err(Error::config(format!("{direction}Burst must be below 4 GiB")));
        }
        Ok(Some(Self { bytes_per_second: bits_per_second / 8, burst_bits }))
    }
}

impl Config for Bandwidth {
    fn validate(&self) -> Result<()> {
        self.limits().map(drop)
    }
}
