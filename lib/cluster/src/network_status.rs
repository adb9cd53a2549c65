//! The network-status annotation, in which Multus lists a pod's interfaces.

use std::net::IpAddr;

use braid_cni::{Dns, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The pod annotation that says what each network gave it.
pub const NETWORK_STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

/// A pod's author can write the annotation, and `{}` takes a hundred times its room once it is parsed. This is eight
/// objects for each of the most attachments that a pod may have.
const MAX_OBJECTS: usize = 2048;
/// The same limit for values of any type, since `device-info` may hold anything.
const MAX_VALUES: usize = 8 * MAX_OBJECTS;

/// One interface of a pod. The order of the fields is their order in the annotation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkStatus {
    /// The network, as `namespace/name`. The primary network has no namespace, nor has any under old versions of Multus.
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub interface: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ips: Vec<IpAddr>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub mac: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    /// Whether this is the pod's interface on the primary network.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub default: bool,
    pub dns: Dns,
    #[serde(rename = "device-info", skip_serializing_if = "Option::is_none")]
    pub device_info: Option<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gateway: Vec<String>,
}

impl NetworkStatus {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ips.clone()
    }

    /// Reads the annotation. Anyone who may edit the pod may have written it, so text that is unreadable or past the
    /// limits counts as empty, which says nothing about any address.
    pub fn parse(text: &str) -> Vec<Self> {
        let objects = text.bytes().filter(|byte| *byte == b'{').count();
        if objects == 0 || objects > MAX_OBJECTS {
            return Vec::new();
        }
        let parsed = json::parse_limited(text.as_bytes(), NETWORK_STATUS, MAX_VALUES);
        parsed.and_then(|value| json::decode(&value)).unwrap_or_default()
    }

    /// The annotation's text, laid out as upstream lays it out.
    pub fn render(entries: &[Self]) -> String {
        let objects: Vec<_> = entries.iter().map(|entry| json::pretty(&serde_json::json!(entry))).collect();
        format!("[{}]", objects.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_go_reads_it() {
        let entries = NetworkStatus::parse(r#"[{"Name": "ns/a", "ips": ["192.0.2.1"], "mac": null, "other": 1}]"#);
        assert_eq!((entries.len(), entries[0].name.as_str()), (1, "ns/a"));
        assert_eq!(entries[0].addresses(), [IpAddr::from([192, 0, 2, 1])]);
    }

    #[test]
    fn what_is_unreadable_or_past_a_limit_is_empty() {
        let objects = |count| format!("[{}]", vec!["{}"; count].join(","));
        let values = |count| format!(r#"[{{"device-info": [{}]}}]"#, vec!["0"; count].join(","));
        assert_eq!(NetworkStatus::parse(&objects(MAX_OBJECTS)).len(), MAX_OBJECTS);
        assert_eq!(NetworkStatus::parse(&values(MAX_VALUES / 2)).len(), 1);
        for text in ["", "[{", "{}", r#"[{"ips": ["x"]}]"#, &objects(MAX_OBJECTS + 1), &values(MAX_VALUES)] {
            assert_eq!(NetworkStatus::parse(text), []);
        }
    }
}
