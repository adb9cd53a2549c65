//! The record of a sandbox's networks, in upstream's format, so that either side can delete what the other added.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_cni::json::{self, Object};
use braid_cni::runtime::{Attachment, Cached, Network};
use braid_cni::{Args, Result};
use braid_host::sandbox::SandboxIdentity;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::delegate::{Delegate, Origin};
use crate::device::Device;
use crate::settings::is_blank;

const FORMAT: u32 = 1;
const IDENTITY: &str = "braidSandbox";

/// All that is known on disk of one sandbox.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Record {
    /// In ADD order.
    pub(crate) delegates: Vec<Delegate>,
    /// Elements whose config is beyond recovery. They are kept, so that the loss is not hidden.
    pub(crate) damaged: Vec<Value>,
    /// Whether a readable record was found, and not only cached results.
    pub(crate) found: bool,
    /// What tells that the sandbox is gone. Upstream's records, and those of format version 1, lack it.
    pub(crate) identity: Option<SandboxIdentity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Element {
    name: String,
    bytes: String,
    #[serde(rename = "CNINetworkConfigList")]
    conf_list: UpstreamConfList,
    ifname_request: String,
    mac_request: String,
    ip_request: Vec<String>,
    #[serde(rename = "infinibandGUIDRequest")]
    infiniband_guid: String,
    #[serde(rename = "default-route")]
    default_route: Option<Vec<IpAddr>>,
    #[serde(rename = "deviceID")]
    device_id: String,
    resource_name: String,
    braid: Option<Extension>,
}

/// Where upstream has this, its `Bytes` is only a summary, and a DEL with that leaks the primary's address.
#[derive(Default, Deserialize)]
#[serde(default)]
struct UpstreamConfList {
    name: String,
    #[serde(rename = "CNIVersion")]
    cni_version: String,
    #[serde(rename = "DisableCheck")]
    disable_check: bool,
    #[serde(rename = "DisableGC")]
    disable_gc: bool,
    plugins: Vec<UpstreamPlugin>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UpstreamPlugin {
    bytes: String,
}

/// What upstream leaves out and a DEL needs. Later formats may only add keys.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Extension {
    version: u32,
    origin: StoredOrigin,
    netns: String,
    cni_args: Vec<(String, String)>,
    capability_args: Object,
}

/// [`Origin`] as it is stored.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredOrigin {
    Primary,
    Default,
    Annotation,
    Auxiliary,
    External,
}

impl From<Origin> for StoredOrigin {
    fn from(origin: Origin) -> Self {
        match origin {
            Origin::Primary => Self::Primary,
            Origin::Default => Self::Default,
            Origin::Annotation => Self::Annotation,
            Origin::Auxiliary => Self::Auxiliary,
            Origin::External => Self::External,
        }
    }
}

impl From<StoredOrigin> for Origin {
    fn from(origin: StoredOrigin) -> Self {
        match origin {
            StoredOrigin::Primary => Self::Primary,
            StoredOrigin::Default => Self::Default,
            StoredOrigin::Annotation => Self::Annotation,
            StoredOrigin::Auxiliary => Self::Auxiliary,
            StoredOrigin::External => Self::External,
        }
    }
}

impl Record {
    /// Joins a record's text with the sandbox's cached results, each of which makes up for gaps in the other.
    /// `sandbox` supplies what both lack.
    pub(crate) fn read(text: Option<&[u8]>, mut results: Vec<Cached>, sandbox: &Attachment) -> Self {
        let parsed = text.map(|text| json::parse(text, "the sandbox's record")).transpose();
        let parsed = parsed.inspect_err(|error| tracing::warn!("{error}; going by the cached results"));
        let elements = parsed.ok().flatten().and_then(|value| value.as_array().cloned()).unwrap_or_default();
        let mut record = Self { found: !elements.is_empty(), identity: text.and_then(identity), ..Self::default() };
        for (position, mut raw) in elements.into_iter().enumerate() {
            let element: Element = json::decode(&raw).unwrap_or_default();
            let ifname = match (element.ifname_request.as_str(), position) {
                ("", 0) => sandbox.ifname.clone(),
                ("", _) => format!("net{position}"),
                (requested, _) => requested.to_owned(),
            };
            let network = element.network();
            let on_interface = |cached: &Cached| cached.attachment.ifname == ifname;
            let is_own = |cached: &Cached| network.as_ref().is_none_or(|network| network.name == cached.network.name);
            let cached =
                results.iter().position(|each| on_interface(each) && is_own(each)).map(|at| results.remove(at));
            if cached.is_none() && element.braid.is_none() && results.iter().any(on_interface) {
                // Upstream's hot-plug gave the interface to another network, and never updates the record.
                continue;
            }
            let attachment = cached.as_ref().map(|cached| without_requests(&cached.attachment));
            let attachment = attachment.unwrap_or_else(|| Attachment { ifname: ifname.clone(), ..sandbox.clone() });
            match network.or(cached.map(|cached| cached.network)) {
                Some(network) => record.delegates.push(element.into_delegate(position, network, attachment)),
                None => {
                    if let Some(object) = raw.as_object_mut() {
                        json::set(object, "ifnameRequest", ifname);
                    }
                    record.damaged.push(raw);
                }
            }
        }
        results.sort_by_key(|cached| cached.attachment.ifname != sandbox.ifname);
        for Cached { network, attachment, .. } in results {
            let attachment = without_requests(&attachment);
            record.delegates.push(Delegate::without_request(
                network.name.clone(),
                Origin::External,
                network,
                attachment,
            ));
        }
        record
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.delegates.is_empty() && self.damaged.is_empty()
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut elements: Vec<_> = self.delegates.iter().map(element).chain(self.damaged.iter().cloned()).collect();
        if let Some((first, identity)) = elements.first_mut().and_then(Value::as_object_mut).zip(self.identity.as_ref())
        {
            first.insert(IDENTITY.into(), json!(identity));
        }
        elements.into()
    }
}

/// Reads only [`Record::identity`] from a record's text, and builds nothing else.
pub(crate) fn identity(text: &[u8]) -> Option<SandboxIdentity> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct IdentityOnly {
        braid_sandbox: Option<SandboxIdentity>,
    }
    serde_json::from_slice::<Vec<IdentityOnly>>(text).ok()?.into_iter().next()?.braid_sandbox
}

impl Element {
    fn network(&self) -> Option<Network> {
        let unpack = |bytes: &str| json::parse(&BASE64.decode(bytes).ok()?, "the saved config").ok();
        let UpstreamConfList { name, cni_version, disable_check, disable_gc, plugins } = &self.conf_list;
        let config = if plugins.is_empty() {
            unpack(&self.bytes)?
        } else {
            let plugins: Vec<_> = plugins.iter().map(|plugin| unpack(&plugin.bytes)).collect::<Option<_>>()?;
            json!({"name": name, "cniVersion": cni_version, "disableCheck": disable_check, "disableGC": disable_gc,
                "plugins": plugins})
        };
        Network::new(config).ok()
    }

    fn into_delegate(self, position: usize, network: Network, mut attachment: Attachment) -> Delegate {
        let mut origin = match position {
            0 => Origin::Primary,
            _ if self.name.contains('/') => Origin::Annotation,
            _ => Origin::Default,
        };
        if let Some(Extension { origin: stored, netns, cni_args, capability_args, .. }) = self.braid {
            origin = stored.into();
            let mut args = Args::default();
            // Only damage can have put a pair here that CNI_ARGS cannot carry, and the DEL must go on without it.
            cni_args.iter().for_each(|(key, value)| drop(args.set(key, value)));
            attachment = Attachment { netns, args, capability_args, ..attachment };
        }
        let name = if self.name.is_empty() { network.name.clone() } else { self.name };
        Delegate {
            mac: self.mac_request,
            ips: self.ip_request,
            infiniband_guid: self.infiniband_guid,
            default_route: self.default_route,
            device: (!self.device_id.is_empty()).then_some(Device { resource: self.resource_name, id: self.device_id }),
            ..Delegate::without_request(name, origin, network, attachment)
        }
    }
}

fn element(delegate: &Delegate) -> Value {
    let Delegate { network, attachment, device, .. } = delegate;
    // Upstream knows a list by a summary that has plugins, and uses `Bytes` only if that summary has a version.
    let mut summary = json!({"cniVersion": network.version, "name": network.name});
    let mut kinds = network.plugins.iter().map(|plugin| plugin.kind.as_str());
    let (conf, list) = if network.is_list {
        summary["plugins"] = kinds.map(|kind| json!({"type": kind})).collect();
        (json!({}), summary)
    } else {
        summary["type"] = kinds.next().into();
        (summary, json!({}))
    };
    let extension = Extension {
        version: FORMAT,
        origin: delegate.origin.into(),
        netns: attachment.netns.clone(),
        cni_args: attachment.args.iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        capability_args: attachment.capability_args.clone(),
    };
    let members = [
        ("Conf", conf),
        ("ConfList", list),
        ("Name", json!(delegate.name)),
        ("Bytes", json!(BASE64.encode(network.config.to_string()))),
        // Always, since a name that came from its position would change when an earlier element goes.
        ("ifnameRequest", json!(attachment.ifname)),
        ("macRequest", json!(delegate.mac)),
        ("ipRequest", json!(delegate.ips)),
        ("infinibandGUIDRequest", json!(delegate.infiniband_guid)),
        ("default-route", json!(delegate.default_route)),
        ("deviceID", json!(device.as_ref().map(|device| &device.id))),
        ("resourceName", json!(device.as_ref().map(|device| &device.resource))),
        ("braid", json!(extension)),
    ];
    members
        .into_iter()
        .filter(|(key, value)| !is_blank(value) || (*key == "default-route" && value.is_array()))
        .collect()
}

/// A cached ADD's attachment as a DEL gets it.
fn without_requests(added: &Attachment) -> Attachment {
    let rest = |args: &Args| -> Result<Args> {
        let mut rest = Args::default();
        args.iter()
            .filter(|(key, _)| !["IP", "MAC"].contains(key))
            .try_for_each(|(key, value)| rest.set(key, value))?;
        Ok(rest)
    };
    Attachment { args: rest(&added.args).unwrap_or_else(|_| added.args.clone()), ..added.clone() }
}

#[cfg(test)]
mod tests {
    use braid_cni::CniResult;

    use super::*;

    fn sandbox() -> Attachment {
        Attachment { container_id: "c".into(), ifname: "eth0".into(), ..Attachment::default() }
    }

    fn delegate(name: &str, origin: Origin, ifname: &str) -> Delegate {
        let network = Network::new(json!({"name": name, "cniVersion": "1.0.0", "plugins": [{"type": "t", "own": 1}]}));
        let attachment = Attachment { ifname: ifname.into(), netns: "/run/netns/c".into(), ..sandbox() };
        Delegate::without_request(name.into(), origin, network.unwrap(), attachment)
    }

    fn cached(delegate: &Delegate) -> Cached {
        let Delegate { network, attachment, .. } = delegate.clone();
        Cached { network, attachment, result: CniResult::default() }
    }

    #[test]
    fn what_is_written_is_read_back_whole() {
        let mut rich = delegate("b", Origin::Annotation, "data");
        rich.attachment.args = Args::parse("K8S_POD_NAME=p").unwrap();
        rich.attachment.capability_args.insert("portMappings".into(), json!([{"hostPort": 1}]));
        rich.ips = vec!["10.0.0.1/24".into()];
        rich.default_route = Some(Vec::new());
        rich.device = Some(Device { resource: "vf".into(), id: "0000:01:00.1".into() });
        let identity = Some(SandboxIdentity::capture(&Default::default(), "/proc/self/ns/net".as_ref()).unwrap());
        let delegates = vec![delegate("a", Origin::Primary, "eth0"), rich];
        let record = Record { delegates, damaged: vec![], found: true, identity };
        assert_eq!(Record::read(Some(record.to_json().to_string().as_bytes()), vec![], &sandbox()), record);
    }

    /// The last release's own records are in `tests/upgrade`. This one has every key and every origin.
    #[test]
    fn the_stored_format_stays_as_it_is() {
        let text = include_bytes!("../../../tests/multus/fixtures/stored/record.json");
        let record = Record::read(Some(text), vec![], &sandbox());
        let origins: Vec<_> = record.delegates.iter().map(|each| each.origin).collect();
        assert_eq!(
            origins,
            [Origin::Primary, Origin::Default, Origin::Annotation, Origin::Auxiliary, Origin::External]
        );
        assert_eq!(record.to_json(), serde_json::from_slice::<Value>(text).unwrap());
    }

    #[test]
    fn cached_results_stand_in_for_a_damaged_record_or_config() {
        let added = delegate("a", Origin::External, "eth0");
        for text in ["", "[{", "[]", "{}", r#"[{"Bytes":""}]"#, "[7]"] {
            let record = Record::read(Some(text.as_bytes()), vec![cached(&added)], &sandbox());
            let networks: Vec<_> = record.delegates.iter().map(|each| &each.network).collect();
            assert_eq!((networks, record.damaged.len()), (vec![&added.network], 0), "{text}");
        }
    }

    #[test]
    fn an_element_that_upstreams_hot_plug_replaced_is_forgotten() {
        let [primary, old, new] = [("a", "eth0"), ("old", "net1"), ("new", "net1")]
            .map(|(name, ifname)| delegate(name, Origin::External, ifname));
        let upstream = |each: &Delegate| json!({"Bytes": BASE64.encode(each.network.config.to_string())});
        let text = json!([upstream(&primary), upstream(&old)]).to_string();
        let record = Record::read(Some(text.as_bytes()), vec![cached(&new), cached(&primary)], &sandbox());
        assert_eq!(record.delegates.iter().map(|each| each.name.as_str()).collect::<Vec<_>>(), ["a", "new"]);
    }
}
