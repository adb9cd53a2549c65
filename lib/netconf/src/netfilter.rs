//! What the configs of the plugins that write firewall rules have in common.

use braid_cni::{Error, Result, quote};
use serde::Deserialize;

/// The longest name of a chain.
pub const CHAIN_LEN: usize = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Iptables,
    Nftables,
}

/// Checks a name that will stand unquoted in a rule, as iptables lists it.
pub fn check_name(key: &str, name: &str) -> Result<()> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
    if plain && !name.starts_with('-') && (1..=CHAIN_LEN).contains(&name.len()) {
        return Ok(());
    }
    Err(Error::config(format!("{key} {} must be 1 to 28 letters, digits, \"-\", \"_\", \".\" or \"@\"", quote(name))))
}
