//! The result of an ADD, and its shape in each version.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Code, Error, Result, Version, ip, json};

/// What an ADD made. Plain serde gives the 1.x shape without `cniVersion`; for the wire use [`CniResult::to_json`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CniResult {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<Interface>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ips: Vec<IpConfig>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    #[serde(skip_serializing_if = "Dns::is_empty")]
    pub dns: Dns,
}

/// A link that the attachment uses. Empty strings and a zero MTU stand for "not given".
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Interface {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub mac: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub mtu: u32,
    /// The namespace's path for a link in the pod; empty for one on the host.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sandbox: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub socket_path: String,
    #[serde(rename = "pciID", skip_serializing_if = "String::is_empty")]
    pub pci_id: String,
}

/// One address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpConfig {
    /// An index into [`CniResult::interfaces`]. A foreign plugin's may be out of bounds.
    #[serde(default, deserialize_with = "index", skip_serializing_if = "Option::is_none")]
    pub interface: Option<usize>,
    /// The address, with its subnet's prefix length.
    #[serde(deserialize_with = "ip::cidr")]
    pub address: IpNet,
    #[serde(default, deserialize_with = "ip::optional_addr", skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
}

/// One route. Zero stands for "not given", except in `table` and `scope`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    #[serde(deserialize_with = "ip::cidr")]
    pub dst: IpNet,
    #[serde(default, deserialize_with = "ip::optional_addr", skip_serializing_if = "Option::is_none")]
    pub gw: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub mtu: u32,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub advmss: u32,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub priority: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<u8>,
}

/// Resolver settings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dns {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nameservers: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub domain: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub search: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
}

impl Route {
    /// A route with nothing but a destination and perhaps a gateway.
    pub fn new(dst: IpNet, gw: Option<IpAddr>) -> Self {
        Self { dst, gw, mtu: 0, advmss: 0, priority: 0, table: None, scope: None }
    }
}

impl Dns {
    /// Whether it sets nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A result before 0.3.0: one address of each family, each with its routes.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Legacy {
    ip4: Option<LegacyFamily>,
    ip6: Option<LegacyFamily>,
    dns: Dns,
}

#[derive(Serialize, Deserialize)]
struct LegacyFamily {
    #[serde(deserialize_with = "ip::cidr")]
    ip: IpNet,
    #[serde(default, deserialize_with = "ip::optional_addr", skip_serializing_if = "Option::is_none")]
    gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    routes: Vec<Route>,
}

impl CniResult {
    /// Reads a result in the shape of its own `cniVersion`, or of `assumed` if it has none. `path` names it in errors.
    pub fn from_json(value: &Value, assumed: Version, path: &str) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Versioned {
            cni_version: String,
        }
        let version = match json::decode_at::<Versioned>(value, path)?.cni_version.as_str() {
            "" => assumed,
            declared => declared.parse()?,
        };
        if version >= Version::V0_3_0 {
            return json::decode_at(value, path);
        }
        let legacy: Legacy = json::decode_at(value, path)?;
        let mut result = Self { dns: legacy.dns, ..Self::default() };
        for family in [legacy.ip4, legacy.ip6].into_iter().flatten() {
            result.ips.push(IpConfig { interface: None, address: family.ip, gateway: family.gateway });
            result.routes.extend(family.routes);
        }
        Ok(result)
    }

    /// The result in the shape of `version`. Fails only before 0.3.0, which cannot express one with no address.
    pub fn to_json(&self, version: Version) -> Result<Value> {
        let mut shaped = json!({"cniVersion": version});
        if version < Version::V0_3_0 {
            self.add_families(&mut shaped, version)?;
        } else {
            self.add_lists(&mut shaped, version);
        }
        if version < Version::V1_0_0 || !self.dns.is_empty() {
            shaped["dns"] = json!(self.dns);
        }
        Ok(shaped)
    }

    fn add_families(&self, shaped: &mut Value, version: Version) -> Result<()> {
        if self.ips.is_empty() {
            let message = format!("cniVersion {version} cannot report a network with no address; use 0.3.1 or later");
            return Err(Error::new(Code::INCOMPATIBLE_VERSION, message));
        }
        for (key, v4) in [("ip4", true), ("ip6", false)] {
            if let Some(first) = self.ips.iter().find(|ip| ip.address.addr().is_ipv4() == v4) {
                let routes = self.routes.iter().filter(|route| route.dst.addr().is_ipv4() == v4);
                let routes = routes.map(|route| Route::new(route.dst, route.gw)).collect();
                shaped[key] = json!(LegacyFamily { ip: first.address, gateway: first.gateway, routes });
            }
        }
        Ok(())
    }

    fn add_lists(&self, shaped: &mut Value, version: Version) {
        let before_1_0 = version < Version::V1_0_0;
        let interface = |link: &Interface| {
            let Interface { name, mac, sandbox, .. } = link.clone();
            if before_1_0 { json!(Interface { name, mac, sandbox, ..Interface::default() }) } else { json!(link) }
        };
        let address = |ip: &IpConfig| {
            let mut entry = json!(ip);
            if let Some(entry) = entry.as_object_mut().filter(|_| before_1_0) {
                entry.shift_insert(0, "version".into(), if ip.address.addr().is_ipv4() { "4" } else { "6" }.into());
            }
            entry
        };
        let lists: [(&str, Vec<Value>); 3] = [
            ("interfaces", self.interfaces.iter().map(interface).collect()),
            ("ips", self.ips.iter().map(address).collect()),
            ("routes", self.routes.iter().map(|route| json!(route)).collect()),
        ];
        for (key, list) in lists.into_iter().filter(|(_, list)| !list.is_empty()) {
            shaped[key] = list.into();
        }
    }
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

/// Old plugins write -1 for "no interface".
fn index<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    Ok(Option::<i64>::deserialize(deserializer)?.and_then(|index| index.try_into().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full() -> Value {
        json!({"cniVersion": "1.1.0",
            "interfaces": [{"name": "net1", "mac": "02:00:00:00:00:01", "mtu": 1400, "sandbox": "/ns", "pciID": "p"}],
            "ips": [{"interface": 0, "address": "10.0.0.2/24", "gateway": "10.0.0.1"},
                    {"address": "10.0.1.2/24"}, {"address": "fd00::2/64"}],
            "routes": [{"dst": "0.0.0.0/0", "gw": "10.0.0.1", "priority": 5, "scope": 0}, {"dst": "::/0"}]})
    }

    fn shaped(version: Version) -> Value {
        CniResult::from_json(&full(), Version::V0_1_0, "").unwrap().to_json(version).unwrap()
    }

    #[test]
    fn the_newest_shape_passes_through_whole() {
        assert_eq!(shaped(Version::V1_1_0), full());
    }

    #[test]
    fn the_middle_shape_has_ip_versions_and_always_dns() {
        let result = shaped(Version::V0_3_1);
        assert_eq!(result["interfaces"], json!([{"name": "net1", "mac": "02:00:00:00:00:01", "sandbox": "/ns"}]));
        assert_eq!(result["ips"][2], json!({"version": "6", "address": "fd00::2/64"}));
        assert_eq!(result["dns"], json!({}));
    }

    #[test]
    fn the_oldest_shape_keeps_the_first_address_of_each_family() {
        let expected = json!({"cniVersion": "0.2.0", "dns": {},
            "ip4": {"ip": "10.0.0.2/24", "gateway": "10.0.0.1", "routes": [{"dst": "0.0.0.0/0", "gw": "10.0.0.1"}]},
            "ip6": {"ip": "fd00::2/64", "routes": [{"dst": "::/0"}]}});
        assert_eq!(shaped(Version::V0_2_0), expected);
        assert_eq!(CniResult::default().to_json(Version::V0_2_0).unwrap_err().code, Code::INCOMPATIBLE_VERSION);
    }

    #[test]
    fn every_shape_reads_back_with_or_without_its_version() {
        for version in Version::ALL {
            let mut value = shaped(version);
            value.as_object_mut().unwrap().remove("cniVersion");
            assert_eq!(CniResult::from_json(&value, version, "").unwrap().to_json(version).unwrap(), shaped(version));
        }
    }

    #[test]
    fn gos_empty_values_are_absent() {
        let value = json!({"interfaces": null, "ips": [{"interface": -1, "address": "10.0.0.2/24", "gateway": ""}]});
        let expected = IpConfig { interface: None, address: "10.0.0.2/24".parse().unwrap(), gateway: None };
        assert_eq!(CniResult::from_json(&value, Version::V0_3_1, "").unwrap().ips, [expected]);
    }
}
