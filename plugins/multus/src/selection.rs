//! The annotations by which a pod asks for networks, in both their syntaxes.

use std::net::IpAddr;

use braid_cni::json::{self, Object};
use braid_cni::{Error, Finding, Mac, Result, ip, names, quote};
use serde::{Deserialize, Serialize};

use crate::limits;

/// The pod annotation that lists extra networks.
pub const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
/// The pod annotation that replaces the primary network.
pub const DEFAULT_NETWORK: &str = "v1.multus-cni.io/default-network";

const MAX_ATTACHMENTS: usize = 256;

/// One network that a pod asks for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selection {
    /// The namespace of the NetworkAttachmentDefinition.
    pub namespace: String,
    /// The name of the NetworkAttachmentDefinition.
    pub name: String,
    /// The name that the interface must have in the pod.
    pub interface: Option<String>,
    pub(crate) request: Request,
}

/// What a pod asks of one attachment. Addresses stay as their author wrote them.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Request {
    pub(crate) ips: Vec<String>,
    pub(crate) mac: String,
    pub(crate) cni_args: Object,
    pub(crate) infiniband_guid: String,
    pub(crate) device_id: String,
    /// The name of an IPAMClaim in the pod's namespace.
    pub(crate) ipam_claim: String,
    pub(crate) port_mappings: Vec<PortMapping>,
    pub(crate) bandwidth: Option<Bandwidth>,
    /// An empty list asks to keep the attachment's own default routes.
    pub(crate) default_route: Option<Vec<IpAddr>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PortMapping {
    host_port: u16,
    container_port: u16,
    #[serde(skip_serializing_if = "String::is_empty")]
    protocol: String,
    #[serde(rename = "hostIP", skip_serializing_if = "String::is_empty")]
    host_ip: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Bandwidth {
    ingress_rate: u64,
    ingress_burst: u64,
    egress_rate: u64,
    egress_burst: u64,
}

/// An item of the JSON syntax.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Item {
    name: String,
    namespace: String,
    interface: String,
    #[serde(rename = "interfaceRequest")]
    interface_request: String,
    ips: Vec<String>,
    mac: String,
    cni_args: Object,
    infiniband_guid: String,
    #[serde(rename = "deviceID")]
    device_id: String,
    #[serde(rename = "portMappings")]
    port_mappings: Vec<PortMapping>,
    bandwidth: Option<Bandwidth>,
    default_route: Option<Vec<String>>,
    ipam_claim_reference: String,
}

impl Selection {
    /// `namespace/name`, as network-status spells it.
    pub fn qualified_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The addresses asked for, as their author wrote them.
    pub fn ips(&self) -> &[String] {
        &self.request.ips
    }

    /// Whether the annotation itself gives the attachment a device.
    pub fn names_device(&self) -> bool {
        !self.request.device_id.is_empty()
    }
}

impl Request {
    /// Refuses values that are not what they claim to be, and so keeps them from adding pairs to `CNI_ARGS`.
    pub(crate) fn validate(&self) -> Result<()> {
        for address in &self.ips {
            if address.contains('/') {
                ip::parse_cidr(address)?;
            } else {
                ip::parse_addr(address)?;
            }
        }
        let hardware = [&self.mac, &self.infiniband_guid];
        hardware.into_iter().filter(|text| !text.is_empty()).try_for_each(|text| text.parse::<Mac>().map(drop))
    }
}

/// Parses the value of [`NETWORKS`] for a pod in `namespace`. Keys that look misspelt are added to `findings`.
pub fn parse_networks(text: &str, namespace: &str, findings: &mut Vec<Finding>) -> Result<Vec<Selection>> {
    let checked = parse(text, namespace, findings).and_then(|items| check_gateways(&items).map(|()| items));
    checked.map_err(|error| error.within(format_args!("annotation {NETWORKS}")))
}

/// Parses the value of [`DEFAULT_NETWORK`]. `namespace` is the config's `multusNamespace`.
pub fn parse_default_network(text: &str, namespace: &str, findings: &mut Vec<Finding>) -> Result<Selection> {
    let only = parse(text, namespace, findings).and_then(|items| match <[Selection; 1]>::try_from(items) {
        Ok([only]) => Ok(only),
        Err(items) => Err(Error::config(format!("exactly one network must be named, not {}", items.len()))),
    });
    only.map_err(|error| error.within(format_args!("annotation {DEFAULT_NETWORK}")))
}

/// A pod has one default route for each family.
pub(crate) fn check_gateways<'a>(selections: impl IntoIterator<Item = &'a Selection>) -> Result<()> {
    let gateways = selections.into_iter().flat_map(|item| item.request.default_route.iter().flatten());
    let (v4, v6): (Vec<&IpAddr>, Vec<&IpAddr>) = gateways.partition(|gateway| gateway.is_ipv4());
    match [v4, v6].iter().find_map(|family| family.first_chunk::<2>()) {
        Some([one, other]) => {
            Err(Error::config(format!("multus does not support ECMP for default-route: choose {one} or {other}")))
        }
        None => Ok(()),
    }
}

fn parse(text: &str, namespace: &str, findings: &mut Vec<Finding>) -> Result<Vec<Selection>> {
    let items: Vec<Item> = if text.trim().is_empty() {
        Vec::new()
    } else if text.contains(['[', '{', '"']) {
        let mut list = limits::parse(text, "the list of networks")?;
        if let Some(items) = list.as_array_mut() {
            items.truncate(MAX_ATTACHMENTS + 1);
        }
        json::decode_noting(&list, "", findings)?
    } else {
        text.split(',').take(MAX_ATTACHMENTS + 1).map(short_item).collect::<Result<_>>()?
    };
    if items.len() > MAX_ATTACHMENTS {
        return Err(Error::config(format!("a pod may ask for at most {MAX_ATTACHMENTS} networks")));
    }
    let selections = items.into_iter().map(|item| item.check(namespace)).collect::<Result<Vec<_>>>()?;
    findings.extend(crate::ipam_claim::lint_repeats(&selections));
    Ok(selections)
}

/// `[namespace/]name[@interface]`.
fn short_item(text: &str) -> Result<Item> {
    let (network, interface) = text.split_once('@').unwrap_or((text, ""));
    let (namespace, name) = network.split_once('/').unwrap_or(("", network));
    let [namespace, name, interface] = [namespace, name, interface].map(|part| part.trim().to_owned());
    if interface.contains('@') || name.contains('/') {
        return Err(Error::config(format!("{} is not [namespace/]name[@interface]", quote(text.trim()))));
    }
    Ok(Item { namespace, name, interface, ..Item::default() })
}

impl Item {
    fn check(self, pod_namespace: &str) -> Result<Selection> {
        if self.name.is_empty() {
            return Err(Error::config("an item has no network name"));
        }
        let namespace = if self.namespace.is_empty() { pod_namespace.to_owned() } else { self.namespace };
        check_object_name("namespace", &namespace)?;
        check_object_name("network name", &self.name)?;
        let interface = [self.interface, self.interface_request].into_iter().find(|name| !name.is_empty());
        if let Some(name) = &interface {
            names::check_interface(name).map_err(Error::config)?;
        }
        let ipam_claim = self.ipam_claim_reference;
        if !ipam_claim.is_empty() {
            check_object_name(crate::ipam_claim::ITEM_KEY, &ipam_claim)?;
        }
        let gateways = self.default_route.map(|list| list.iter().map(|text| ip::parse_addr(text)).collect());
        let Self { name, ips, mac, cni_args, infiniband_guid, device_id, port_mappings, bandwidth, .. } = self;
        let default_route = gateways.transpose()?;
        let request = Request {
            ips,
            mac,
            cni_args,
            infiniband_guid,
            device_id,
            ipam_claim,
            port_mappings,
            bandwidth,
            default_route,
        };
        request.validate()?;
        Ok(Selection { namespace, name, interface, request })
    }
}

/// No object can have any other name, and these are safe in a URL's path.
fn check_object_name(what: &str, name: &str) -> Result<()> {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_alphanumeric)
            && label.ends_with(is_alphanumeric)
            && label.chars().all(|c| is_alphanumeric(c) || c == '-')
    };
    if name.len() <= 253 && name.split('.').all(is_label) {
        return Ok(());
    }
    Err(Error::config(format!("{what} {} is invalid: use lower-case letters, digits, \"-\" and \".\"", quote(name))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn networks(text: &str) -> Result<Vec<Selection>> {
        parse_networks(text, "home", &mut Vec::new())
    }

    #[test]
    fn both_syntaxes_give_the_same_selections() {
        let short = networks(" a , other/b.v2 @ data0,a").unwrap();
        let long = r#"[{"name":"a"},{"NAME":"b.v2","namespace":"other","interfaceRequest":"x","interface":"data0"},
            {"name":"a","ips":null}]"#;
        assert_eq!(short, networks(long).unwrap());
        let names: Vec<_> = short.iter().map(|item| (item.qualified_name(), item.interface.as_deref())).collect();
        assert_eq!(names, [("home/a".into(), None), ("other/b.v2".into(), Some("data0")), ("home/a".into(), None)]);
    }

    #[test]
    fn an_empty_annotation_asks_for_nothing() {
        for text in ["", " \n", "[]"] {
            assert_eq!(networks(text).unwrap(), []);
        }
    }

    #[test]
    fn a_bad_item_is_refused_with_its_cause_first() {
        let cases = [
            ("a,,b", "an item has no network name"),
            ("[null]", "an item has no network name"),
            ("a/b/c", "\"a/b/c\" is not [namespace/]name[@interface]"),
            ("Upper", "network name \"Upper\" is invalid"),
            ("a@sixteen-bytes-xx", "interface name \"sixteen-bytes-xx\" is invalid"),
            (r#"[{"name":"../secrets"}]"#, "network name \"../secrets\" is invalid"),
            (r#"[{"name":"a","ips":["10.0.0.1;MAC=x"]}]"#, "\"10.0.0.1;MAC=x\" is not an IP address"),
            (r#"[{"name":"a","ipam-claim-reference":"other/vm"}]"#, "ipam-claim-reference \"other/vm\" is invalid"),
            (r#"[{"name":"a","mac":"02:00"}]"#, "\"02:00\" is not a MAC address"),
            (r#"[{"name":"a","default-route":["10.0.0.1","10.0.0.2"]}]"#, "multus does not support ECMP"),
            (r#"{"name":"a"}"#, "expected a list, not an object"),
            (r#"[{"name":"a""#, "invalid JSON in the list of networks"),
            (&vec!["a"; 257].join(","), "a pod may ask for at most 256 networks"),
        ];
        for (text, cause) in cases {
            let message = networks(text).unwrap_err().msg;
            assert!(message.starts_with(cause) && message.contains(NETWORKS), "{text}: {message}");
        }
    }

    #[test]
    fn the_default_network_is_exactly_one() {
        assert_eq!(parse_default_network("a", "system", &mut Vec::new()).unwrap().qualified_name(), "system/a");
        for text in ["", "[]", "a,b"] {
            assert!(parse_default_network(text, "system", &mut Vec::new()).unwrap_err().msg.starts_with("exactly one"));
        }
    }

    #[test]
    fn a_misspelt_key_changes_nothing_and_draws_a_warning() {
        let mut findings = Vec::new();
        let parsed = parse_networks(r#"[{"name":"a","defaultRoute":["10.0.0.1"]}]"#, "home", &mut findings).unwrap();
        assert_eq!(parsed[0].request.default_route, None);
        assert!(findings[0].message.ends_with("did you mean \"default-route\"?"), "{findings:?}");
    }
}
