//! The config of `dhcp`: what to tell servers, and what of their answer to pass on.

use std::path::PathBuf;

use braid_cni::{Error, Finding, Result, json, quote};
use serde::Deserialize;
use serde_json::Value;

pub const DEFAULT_SOCKET: &str = "/run/cni/dhcp.sock";

pub const HOST_NAME: u8 = 12;
pub const CLIENT_ID: u8 = 61;
const OPTION_NAMES: [(&str, u8); 6] = [
    ("subnet-mask", 1),
    ("routers", 3),
    ("host-name", HOST_NAME),
    ("vendor-class-identifier", 60),
    ("dhcp-client-identifier", CLIENT_ID),
    ("user-class", 77),
];
pub const MAX_OPTION: usize = 255;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    daemon_socket_path: String,
    request: Vec<RequestKeys>,
    provide: Vec<ProvideKeys>,
    priority: u32,
    suppress: Vec<Suppressed>,
    send_hostname: bool,
    #[serde(rename = "clientID")]
    client_id: ClientIdSource,
    #[serde(rename = "useDNS")]
    use_dns: bool,
    detect_conflicts: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestKeys {
    option: String,
    skip_default: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ProvideKeys {
    option: String,
    value: String,
    from_arg: String,
    r#type: Option<u8>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Suppressed {
    Gateway,
}

/// What a client id is made from.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClientIdSource {
    #[default]
    Sandbox,
    PodUid,
    PodName,
}

/// A checked `ipam` object.
pub struct Config {
    /// Option 55.
    pub requested: Vec<u8>,
    pub provided: Vec<ProvidedOption>,
    /// The metric of the routes.
    pub priority: u32,
    pub suppress_gateway: bool,
    pub send_hostname: bool,
    pub client_id: ClientIdSource,
    pub use_dns: bool,
    /// Whether to probe for an IPv4 address before it is used.
    pub detect_conflicts: bool,
}

/// An element of `provide`.
pub struct ProvidedOption {
    pub code: u8,
    pub value: String,
    /// A key of `CNI_ARGS`, which outranks `value`.
    pub from_arg: String,
    /// The byte to put before a client id.
    pub id_type: Option<u8>,
}

/// What is wrong or suspect in the `ipam` object of one plugin's config.
pub fn lint(config: &Value) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = Config::parse(config, &mut findings) {
        findings.push(error.into());
    }
    findings
}

/// Where a network's daemon listens. It reads no other key, so that a config on which ADD failed cannot fail DEL.
pub fn socket_path(config: &Value) -> PathBuf {
    let path = ipam(config).as_object().and_then(|ipam| json::get(ipam, "daemonSocketPath")?.as_str());
    path.filter(|path| !path.is_empty()).unwrap_or(DEFAULT_SOCKET).into()
}

pub fn ipam(config: &Value) -> &Value {
    config.as_object().and_then(|config| json::get(config, "ipam")).unwrap_or(&Value::Null)
}

impl Config {
    pub fn parse(config: &Value, findings: &mut Vec<Finding>) -> Result<Self> {
        let ipam = ipam(config);
        if ipam.is_null() {
            return Err(Error::config("the network config has no \"ipam\"; add \"ipam\": {\"type\": \"dhcp\"}"));
        }
        let keys: Keys = json::decode_noting(ipam, "ipam", findings)?;
        for ignored in ["routes", "gateway", "dns"] {
            if ipam.as_object().is_some_and(|ipam| json::get(ipam, ignored).is_some()) {
                findings.push(Finding::warning(format!("ipam.{ignored} has no effect: the DHCP server decides")));
            }
        }
        let provided = keys.provide.iter().enumerate().map(|(index, entry)| entry.check(index));
        let provided = provided.collect::<Result<Vec<_>>>()?;
        if keys.client_id != ClientIdSource::Sandbox && provided.iter().any(|option| option.code == CLIENT_ID) {
            return Err(Error::config("ipam.clientID and ipam.provide both set the client id; remove one"));
        }
        Ok(Self {
            requested: keys.requested()?,
            provided,
            priority: keys.priority,
            suppress_gateway: keys.suppress.contains(&Suppressed::Gateway),
            send_hostname: keys.send_hostname,
            client_id: keys.client_id,
            use_dns: keys.use_dns,
            detect_conflicts: keys.detect_conflicts,
        })
    }

    /// A key in use that upstream's daemon would ignore without a word.
    pub fn key_unknown_upstream(&self) -> Option<&'static str> {
        let keys = [
            ("clientID", self.client_id != ClientIdSource::Sandbox),
            ("sendHostname", self.send_hostname),
            ("useDNS", self.use_dns),
            ("provide[].type", self.provided.iter().any(|option| option.id_type.is_some())),
        ];
        keys.into_iter().find_map(|(key, used)| used.then_some(key))
    }

    /// A key in use that upstream's daemon would ignore, and so would Braid's first.
    pub fn key_unknown_to_first_release(&self) -> Option<&'static str> {
        self.detect_conflicts.then_some("detectConflicts")
    }

    /// Upstream's daemon ignores the keys that shape a client id, and a server would refuse its leases under another.
    pub fn with_upstreams_client_id(mut self) -> Self {
        self.client_id = ClientIdSource::Sandbox;
        self.provided.iter_mut().for_each(|option| option.id_type = None);
        self
    }
}

impl Keys {
    fn requested(&self) -> Result<Vec<u8>> {
        let named = self.request.iter().enumerate().filter(|(_, entry)| !entry.option.is_empty());
        let named = named.map(|(index, entry)| option_code(&entry.option, "request", index));
        let mut codes = named.collect::<Result<Vec<_>>>()?;
        if !self.request.iter().any(|entry| entry.skip_default) {
            codes.extend([3, 1]);
        }
        if self.use_dns {
            codes.extend([1, 6, 15, 119]);
        }
        let mut seen = [false; 256];
        codes.retain(|&code| !std::mem::replace(&mut seen[usize::from(code)], true));
        Ok(codes)
    }
}

impl ProvideKeys {
    fn check(&self, index: usize) -> Result<ProvidedOption> {
        let code = option_code(&self.option, "provide", index)?;
        if self.r#type.is_some() && code != CLIENT_ID {
            return Err(Error::config(format!("ipam.provide[{index}].type is only for dhcp-client-identifier")));
        }
        if self.value.len() + usize::from(self.r#type.is_some()) > MAX_OPTION {
            return Err(Error::config(format!("ipam.provide[{index}].value is too long; 255 bytes fit a DHCP option")));
        }
        Ok(ProvidedOption { code, value: self.value.clone(), from_arg: self.from_arg.clone(), id_type: self.r#type })
    }
}

fn option_code(name: &str, list: &str, index: usize) -> Result<u8> {
    let named = OPTION_NAMES.iter().find(|(known, _)| *known == name).map(|(_, code)| *code);
    named.or_else(|| name.parse().ok()).ok_or_else(|| {
        let (name, known) = (quote(name), OPTION_NAMES.map(|(name, _)| name).join(", "));
        Error::config(format!("ipam.{list}[{index}].option {name} is unknown; use a code from 0 to 255, or {known}"))
    })
}

#[cfg(test)]
mod tests {
    use braid_cni::Severity;
    use serde_json::json;

    use super::*;

    #[test]
    fn lint_names_the_key_at_fault() {
        let cases = [
            (json!({"request": [{}, {"option": "mtu"}]}), Severity::Error, "ipam.request[1].option \"mtu\""),
            (json!({"provide": [{"option": "256"}]}), Severity::Error, "ipam.provide[0].option \"256\""),
            (json!({"provide": [{"option": 12}]}), Severity::Error, "ipam.provide[0].option"),
            (json!({"provide": [{"option": "12", "type": 0}]}), Severity::Error, "ipam.provide[0].type"),
            (
                json!({"provide": [{"option": "12", "value": "x".repeat(256)}]}),
                Severity::Error,
                "ipam.provide[0].value",
            ),
            (json!({"provide": [{"option": "61"}], "clientID": "pod-uid"}), Severity::Error, "ipam.clientID"),
            (json!({"suppress": ["routes"]}), Severity::Error, "ipam.suppress[0]"),
            (json!({"clientID": "pod"}), Severity::Error, "ipam.clientID"),
            (json!({"priority": -1}), Severity::Error, "ipam.priority"),
            (json!({"supress": ["gateway"]}), Severity::Warning, "suppress"),
            (json!({"detectConflicts": "yes"}), Severity::Error, "ipam.detectConflicts"),
            (json!({"detect_conflicts": true}), Severity::Warning, "did you mean \"detectConflicts\"?"),
            (json!({"routes": []}), Severity::Warning, "ipam.routes"),
            (Value::Null, Severity::Error, "no \"ipam\""),
        ];
        for (ipam, severity, text) in cases {
            let findings = lint(&json!({"ipam": ipam}));
            assert!(matches!(&findings[..], [f] if f.severity == severity && f.message.contains(text)), "{findings:?}");
        }
        assert_eq!(lint(&json!({"type": "macvlan", "IPAM": {"type": "dhcp", "DaemonSocketPath": "/s"}})), []);
    }
}
