//! What the reference plugins' configs have in common.

use braid_cni::{Call, Mac, Result, json};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// A plugin's keys.
pub trait Config: DeserializeOwned {
    /// Checks what the types cannot, without looking at the node.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    fn read(call: &Call) -> Result<Self> {
        let config: Self = call.decode()?;
        config.validate().map(|()| config)
    }
}

/// One top-level key, or its default if it is unreadable.
///
/// DEL and GC read keys this way. The runtime follows a refused ADD with a DEL of the same config, and refusing
/// that too would leave the pod terminating for ever.
pub fn key_or_default<T: DeserializeOwned + Default>(call: &Call, key: &str) -> T {
    call.member(key).and_then(|value| json::decode(value).ok()).unwrap_or_default()
}

/// The `args` convention: per-pod values under `args.cni`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Args<T: Default> {
    pub cni: T,
}

/// `runtimeConfig` or `args.cni`, for a plugin that reads only `mac` there.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MacRequest {
    #[serde(deserialize_with = "Mac::optional")]
    pub mac: Option<Mac>,
}

/// `args.cni` or `runtimeConfig`, where a pod asks for addresses.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct IpRequest {
    pub(crate) ips: Vec<String>,
}

/// The MAC address to use: the last of `overrides` that is set, else `MAC` in `CNI_ARGS`, else `configured`.
pub fn choose_mac(call: &Call, configured: &Option<Mac>, overrides: &[&Option<Mac>]) -> Result<Option<Mac>> {
    let args = call.args(&["MAC"])?;
    if let Some(mac) = overrides.iter().rev().find_map(|mac| mac.as_ref()) {
        return Ok(Some(mac.clone()));
    }
    let from_args = args.get("MAC").map(str::parse::<Mac>).transpose().map_err(|e| e.within("MAC in CNI_ARGS"))?;
    Ok(from_args.or_else(|| configured.clone()))
}

/// For the numbers where 0 means "not given".
pub fn nonzero(number: u32) -> Option<u32> {
    (number != 0).then_some(number)
}

/// The value that `key` names in a table of choices. An empty string chooses the first.
pub(crate) fn choice<T: Copy>(key: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    choices.iter().find(|(known, _)| name.is_empty() || *known == name).map(|(_, value)| *value).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
        braid_cni::Error::config(format!("{key} {} is not one of {}", braid_cni::quote(name), known.join(", ")))
    })
}
