//! The parts of a NetworkAttachmentDefinition's config that bear on Whereabouts.
//!
//! The agent and the controllers read every definition in the cluster, and parsed JSON can take a hundred times the room
//! of its text. So the rest is skipped without being built.

use std::fmt;

use braid_cni::json;
use serde::Deserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Keys, Network};

/// Room for some 3,000 exclusions.
const MAX_EXCERPT: usize = 64 << 10;

/// A config cut down to its `name` and its Whereabouts `ipam` objects, as JSON text.
#[derive(Debug)]
pub struct ConfigExcerpt(String);

impl ConfigExcerpt {
    /// `None` if the config is not JSON, does not use Whereabouts, or is past the limit. `owner` names it in a warning.
    pub fn of(config: &str, owner: impl fmt::Display) -> Option<Self> {
        let excerpt = object(config.trim_start_matches('\u{feff}'), true)?;
        if excerpt.len() > MAX_EXCERPT {
            tracing::warn!("network {owner} is skipped: its \"ipam\" objects are larger than the limit of 64 KiB");
            return None;
        }
        Some(Self(excerpt))
    }

    /// Its valid networks. The arguments are those of [`Network::all_in`].
    pub fn networks(&self, default_name: &str, defaults: Option<&Keys>) -> Vec<Network> {
        let config = json::parse(self.0.as_bytes(), "the config").unwrap_or_default();
        Network::all_in(&config, default_name, defaults).into_iter().flatten().collect()
    }
}

fn object(text: &str, is_top: bool) -> Option<String> {
    serde_json::Deserializer::from_str(text).deserialize_map(Members { is_top }).ok()?
}

/// Keys keep their order and their repeats, for the parser that reads them as Go does.
struct Members {
    is_top: bool,
}

impl<'de> Visitor<'de> for Members {
    type Value = Option<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let (mut kept, mut uses_whereabouts) = (String::new(), false);
        while let Some((key, value)) = members.next_entry::<String, &RawValue>()? {
            let value = match key.to_ascii_lowercase().as_str() {
                "name" if self.is_top => value.get().to_owned(),
                "ipam" => value.get().to_owned(),
                "plugins" if self.is_top => value.deserialize_seq(Plugins).unwrap_or_else(|_| "null".to_owned()),
                _ => continue,
            };
            // An escape could spell the type's name.
            uses_whereabouts |= value.contains("whereabouts") || value.contains("\\u");
            kept += &format!(",\"{key}\":{value}");
        }
        Ok(uses_whereabouts.then(|| format!("{{{}}}", kept.trim_start_matches(','))))
    }
}

struct Plugins;

impl<'de> Visitor<'de> for Plugins {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut plugins: A) -> Result<String, A::Error> {
        let mut kept = Vec::new();
        while let Some(plugin) = plugins.next_element::<&RawValue>()? {
            kept.extend(object(plugin.get(), false));
        }
        Ok(format!("[{}]", kept.join(",")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excerpt_has_the_same_networks_as_the_whole_config() {
        let ipam = r#"{"type": "whereabouts", "range": "10.0.0.0/24"}"#;
        for (config, count) in [
            (format!(r#"{{"Name": "n", "junk": [[], {{}}], "IPAM": {ipam}}}"#), 1),
            (format!(r#"{{"ipam": {ipam}, "ipam": {{"network_name": "blue"}}}}"#), 1),
            (format!(r#"{{"plugins": [3, {{"ipam": {ipam}}}, {{"ipam": {{}}}}, {{"ipam": {ipam}}}]}}"#), 2),
            (format!(r#"{{"plugins": [], "ipam": {ipam}}}"#), 0),
            (format!(r#"{{"plugins": 1, "ipam": {}}}"#, ipam.replace('w', "\\u0077")), 1),
        ] {
            let whole = Network::all_in(&json::parse(config.as_bytes(), "it").unwrap(), "default", None);
            let networks = ConfigExcerpt::of(&config, "it").unwrap().networks("default", None);
            assert_eq!((networks.len(), networks), (count, whole.into_iter().flatten().collect()), "{config}");
        }
    }

    #[test]
    fn there_is_none_of_another_ipam_or_past_the_limit() {
        let vast = format!(r#"{{"ipam": {{"type": "whereabouts", "exclude": [{}0]}}}}"#, "0,".repeat(MAX_EXCERPT / 2));
        for config in ["", "[]", r#"{"ipam": {"type": "dhcp"}}"#, &vast] {
            assert!(ConfigExcerpt::of(config, "it").is_none());
        }
    }
}
