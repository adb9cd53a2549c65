//! The config of `dhcp`: what to tell servers, and what of their answer to pass on.

use std::net::IpAddr;
use std::path::PathBuf;

use braid_cni::{Error, Finding, Result, Route, json, quote};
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
    families: Option<Vec<Family>>,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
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
    /// Whether to probe for an IPv4 address before it is used. An IPv6 address is always probed.
    pub detect_conflicts: bool,
    /// One or both, in the order of their addresses in the result.
    pub families: Vec<Family>,
    /// IPv6 routes to add. One with no `gw` goes through the advertised router.
    pub routes: Vec<Route>,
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

/// The settings under `net.ipv6.conf.LINK` that a pod's link needs before it is raised, if `ipam.families` has IPv6.
///
/// The daemon does the kernel's work on prefixes, routers and duplicates. The kernel would add addresses and a default route
/// that are in no result, and would take seconds.
pub fn ipv6_link_settings(config: &Value) -> &'static [(&'static str, &'static str)] {
    let families = ipam(config).as_object().and_then(|ipam| json::get(ipam, "families")?.as_array());
    if families.is_some_and(|families| families.iter().any(|family| family == "ipv6")) {
        &[("accept_ra_pinfo", "0"), ("accept_ra_defrtr", "0"), ("accept_dad", "0"), ("disable_ipv6", "0")]
    } else {
        &[]
    }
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
        let families = keys.families(findings)?;
        let has_ipv6 = families.contains(&Family::Ipv6);
        let routes = if has_ipv6 { keys.ipv6_routes(ipam, findings)? } else { Vec::new() };
        for ignored in ["routes", "gateway", "dns"].into_iter().filter(|key| !has_ipv6 || *key != "routes") {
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
            families,
            routes,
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
        (self.families != [Family::Ipv4]).then_some("families").or(self.detect_conflicts.then_some("detectConflicts"))
    }

    /// Upstream's daemon ignores the keys that shape a client id, and a server would refuse its leases under another.
    pub fn with_upstreams_client_id(mut self) -> Self {
        self.client_id = ClientIdSource::Sandbox;
        self.provided.iter_mut().for_each(|option| option.id_type = None);
        self
    }
}

impl Keys {
    fn families(&self, findings: &mut Vec<Finding>) -> Result<Vec<Family>> {
        let families = self.families.clone().unwrap_or_else(|| vec![Family::Ipv4]);
        if !matches!(families[..], [_] | [Family::Ipv4, Family::Ipv6] | [Family::Ipv6, Family::Ipv4]) {
            return Err(Error::config("ipam.families must list \"ipv4\", \"ipv6\" or both, each once"));
        }
        if !families.contains(&Family::Ipv4) {
            let provides_options =
                self.provide.iter().any(|entry| option_code(&entry.option, "", 0).ok() != Some(CLIENT_ID));
            for (key, _) in
                [("request", !self.request.is_empty()), ("provide", provides_options)].iter().filter(|key| key.1)
            {
                findings
                    .push(Finding::warning(format!("ipam.{key} has DHCPv4 options, and ipam.families lacks \"ipv4\"")));
            }
        }
        Ok(families)
    }

    fn ipv6_routes(&self, ipam: &Value, findings: &mut Vec<Finding>) -> Result<Vec<Route>> {
        let listed = ipam.as_object().and_then(|ipam| json::get(ipam, "routes")).filter(|routes| !routes.is_null());
        let mut routes: Vec<Route> =
            listed.map(|routes| json::decode_at(routes, "ipam.routes")).transpose()?.unwrap_or_default();
        for (index, route) in routes.iter().enumerate() {
            let key = format!("ipam.routes[{index}]");
            if route.dst.addr().is_ipv4() {
                findings.push(Finding::warning(format!("{key} has no effect: for IPv4 the DHCP server decides")));
            } else if route.gw.is_some_and(|gateway| gateway.is_ipv4()) {
                return Err(Error::config(format!("{key}.gw is not an IPv6 address; remove it to use the router")));
            } else if route.dst.prefix_len() == 0 && self.suppress.contains(&Suppressed::Gateway) {
                return Err(Error::config(format!("{key} is a default route, which ipam.suppress drops; remove one")));
            } else if *route != (Route { priority: route.priority, ..Route::new(route.dst, route.gw) }) {
                findings.push(Finding::warning(format!("of {key}, only dst, gw and priority have an effect")));
            }
        }
        routes.retain(|route| route.dst.addr().is_ipv6());
        Ok(routes)
    }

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
            (json!({"families": []}), Severity::Error, "ipam.families"),
            (json!({"families": ["ipv6", "ipv6"]}), Severity::Error, "ipam.families"),
            (json!({"families": ["inet6"]}), Severity::Error, "ipam.families[0]"),
            (json!({"families": ["ipv6"], "request": [{"option": "121"}]}), Severity::Warning, "ipam.request"),
            (json!({"families": ["ipv6"], "routes": [{"dst": "10.0.0.0/8"}]}), Severity::Warning, "ipam.routes[0]"),
            (json!({"families": ["ipv6"], "routes": [{"dst": "::/0", "mtu": 1280}]}), Severity::Warning, "only dst"),
            (json!({"families": ["ipv6"], "routes": [{"dst": "::/0", "gw": "192.0.2.1"}]}), Severity::Error, "[0].gw"),
            (
                json!({"families": ["ipv6"], "routes": [{"dst": "::/0"}], "suppress": ["gateway"]}),
                Severity::Error,
                "ipam.suppress",
            ),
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
