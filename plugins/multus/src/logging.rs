//! The keys of the config that concern logs.

use std::path::Path;
use std::time::Duration;

use braid_cni::{Result, json};
use braid_host::root::HostRoot;
use braid_service::log::{Options, Rotation};
use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LogKeys {
    log_level: String,
    log_file: String,
    log_to_stderr: Option<bool>,
    log_options: RotationKeys,
}

#[derive(Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RotationKeys {
    /// In megabytes. Zero means the default.
    max_size: u32,
    /// In days.
    max_age: u32,
    max_backups: usize,
    compress: bool,
}

const DEFAULT_MEGABYTES: u32 = 100;

impl Default for RotationKeys {
    fn default() -> Self {
        Self { max_size: DEFAULT_MEGABYTES, max_age: 5, max_backups: 5, compress: true }
    }
}

impl LogKeys {
    pub(crate) fn new(config: &Value) -> Result<Self> {
        json::decode(config)
    }

    /// `level` and `to_stderr` apply where the config is silent. `logFile` is a path on the host.
    pub(crate) fn options(self, level: &str, to_stderr: bool, host: &HostRoot) -> Options {
        let RotationKeys { max_size, max_age, max_backups, compress } = self.log_options;
        let max_bytes = u64::from(if max_size == 0 { DEFAULT_MEGABYTES } else { max_size }) << 20;
        let max_age = Duration::from_secs(u64::from(max_age) * 24 * 3600);
        Options {
            level: if self.log_level.is_empty() { level.to_owned() } else { self.log_level },
            to_stderr: self.log_to_stderr.unwrap_or(to_stderr),
            file: (!self.log_file.is_empty()).then(|| host.locate(Path::new(&self.log_file))),
            rotation: Some(Rotation { max_bytes, max_age, max_backups, compress }),
            ..Options::default()
        }
    }
}
