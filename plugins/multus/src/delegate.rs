//! One network of one sandbox, with everything that its plugins are told.

use std::net::IpAddr;

use braid_cni::json::{self, Object};
use braid_cni::runtime::{Attachment, Network};
use braid_cni::{Args, Call, Error, Result};
use braid_netconf::pod_identity::IdentityKeys;
use serde_json::{Value, json};

use crate::catalog::{self, ResolvedNetwork};
use crate::device::{self, AttachmentNames, Device};
use crate::pod::PodId;
use crate::selection::{Bandwidth, PortMapping, Request};
use crate::{ipam_claim, stable_mac};

/// Why a sandbox has a network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Primary,
    /// The config gives it to every pod.
    Default,
    /// The pod's annotation lists it.
    Annotation,
    /// The chain of drop-ins, which makes no interface.
    Auxiliary,
    /// Another program attached it through `/delegate`.
    External,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Delegate {
    /// Its name in network-status and in messages.
    pub(crate) name: String,
    pub(crate) origin: Origin,
    pub(crate) network: Network,
    pub(crate) attachment: Attachment,
    pub(crate) mac: String,
    pub(crate) ips: Vec<String>,
    pub(crate) infiniband_guid: String,
    pub(crate) default_route: Option<Vec<IpAddr>>,
    pub(crate) device: Option<Device>,
    /// The network's resource, if it goes without a device of it. Only an ADD's error uses it, so it is not stored.
    pub(crate) missing_resource: Option<String>,
}

/// The runtime's call in the form that every delegate starts from.
pub(crate) fn sandbox_of(call: &Call) -> Result<Attachment> {
    let given = Args::parse_lenient(&call.raw_args);
    let mut args = Args::default();
    args.set("IgnoreUnknown", "true")?;
    let known = ["K8S_POD_NAMESPACE", "K8S_POD_NAME", "K8S_POD_INFRA_CONTAINER_ID", "K8S_POD_UID"];
    let pod = known.into_iter().filter_map(|key| Some((key, given.get(key)?)));
    for (key, value) in pod.chain(given.iter().filter(|(key, _)| !known.contains(key) && *key != "IgnoreUnknown")) {
        args.set(key, value)?;
    }
    let mut offered = call.member("runtimeConfig").and_then(Value::as_object).cloned().unwrap_or_default();
    // containerd capitalises these keys, and not every plugin reads JSON as leniently as Go.
    if let Some(ports) = json::take(&mut offered, "portMappings") {
        let ports: Vec<PortMapping> = json::decode_at(&ports, "runtimeConfig.portMappings")?;
        offered.insert("portMappings".into(), json!(ports));
    }
    if let Some(limits) = json::take(&mut offered, "bandwidth") {
        offered.insert("bandwidth".into(), json!(json::decode_at::<Bandwidth>(&limits, "runtimeConfig.bandwidth")?));
    }
    let (container_id, netns, ifname) = (call.container_id.clone(), call.netns.clone(), call.ifname.clone());
    Ok(Attachment { container_id, netns, ifname, args, capability_args: offered })
}

/// The keys of `runtimeConfig` that a request sets.
pub(crate) fn requested_capabilities(request: &Request) -> Object {
    let requested = [
        ("ips", json!(request.ips)),
        ("mac", json!(request.mac)),
        ("infinibandGUID", json!(request.infiniband_guid)),
        ("deviceID", json!(request.device_id)),
        ("portMappings", json!(request.port_mappings)),
        ("bandwidth", json!(request.bandwidth)),
    ];
    let given = requested.into_iter().filter(|(_, value)| !crate::settings::is_blank(value));
    given.map(|(key, value)| (key.to_owned(), value)).collect()
}

impl Delegate {
    /// A network of which nothing special is asked.
    pub(crate) fn without_request(name: String, origin: Origin, network: Network, attachment: Attachment) -> Self {
        let (mac, infiniband_guid) = (String::new(), String::new());
        Self {
            name,
            origin,
            network,
            attachment,
            mac,
            ips: vec![],
            infiniband_guid,
            default_route: None,
            device: None,
            missing_resource: None,
        }
    }

    /// Applies a pod's request, and the device allotted to it, to a network.
    pub(crate) fn new(
        found: ResolvedNetwork,
        origin: Origin,
        mut attachment: Attachment,
        request: &Request,
        device: Option<Device>,
    ) -> Result<Self> {
        let ResolvedNetwork { name, network, resource } = found;
        catalog::refuse_recursion(&network)?;
        let network = customise(network, &request.cni_args, device.as_ref())
            .map_err(|error| error.within(format_args!("network {name}")))?;
        let offered = &mut attachment.capability_args;
        if origin != Origin::Primary {
            offered.extend(requested_capabilities(request));
        }
        let asked_by_pod = (origin != Origin::Primary && !request.device_id.is_empty()).then_some(&request.device_id);
        if let Some(id) = device.as_ref().map(|device| &device.id).or(asked_by_pod) {
            offered.insert("deviceID".into(), json!(id));
            let file = device::info_path(&name, &attachment.container_id, &attachment.ifname);
            offered.insert("CNIDeviceInfoFile".into(), json!(file));
        }
        // The rest would only bloat the record: it includes all of the pod's annotations.
        offered.retain(|key, _| network.plugins.iter().any(|plugin| plugin.capabilities.contains(key)));
        Ok(Self {
            mac: request.mac.clone(),
            ips: request.ips.clone(),
            infiniband_guid: request.infiniband_guid.clone(),
            default_route: request.default_route.clone(),
            missing_resource: resource.filter(|_| device.is_none()),
            device,
            ..Self::without_request(name, origin, network, attachment)
        })
    }

    /// Applies the network's `allowPersistentIPs` and `stableMac`, for an ADD that joins those `attached`.
    pub(crate) fn with_pod_identity(
        mut self,
        request: &Request,
        is_migration_target: bool,
        attached: &[Self],
    ) -> Result<Self> {
        let applied = IdentityKeys::of(&self.network).and_then(|keys| {
            ipam_claim::apply(&mut self, keys.allow_persistent_ips, request, is_migration_target, attached)?;
            if keys.stable_mac { stable_mac::apply(&mut self, request) } else { Ok(()) }
        });
        applied.map_err(|error| self.add_context(error)).map(|()| self)
    }

    pub(crate) fn ifname(&self) -> &str {
        &self.attachment.ifname
    }

    pub(crate) fn names(&self) -> AttachmentNames<'_> {
        AttachmentNames::new(&self.name, self.ifname())
    }

    /// Whether it needs the name `ifname` for itself.
    pub(crate) fn uses_ifname(&self, ifname: &str) -> bool {
        self.origin != Origin::Auxiliary && self.ifname() == ifname
    }

    pub(crate) fn pod(&self) -> Option<PodId> {
        PodId::from_args(&self.attachment.args)
    }

    /// ADD also carries the requested addresses in `CNI_ARGS`, for plugins that declare no capabilities.
    pub(crate) fn attachment_for_add(&self) -> Result<Attachment> {
        let mut attachment = self.attachment.clone();
        for (key, value) in [("MAC", self.mac.clone()), ("IP", self.ips.join(","))] {
            if !value.is_empty() {
                attachment.args.set(key, &value)?;
            }
        }
        Ok(attachment)
    }

    /// The same attachment with only some of its plugins, if that leaves any.
    pub(crate) fn with_plugins(&self, plugins: std::ops::Range<usize>) -> Option<Self> {
        let mut part = self.clone();
        part.network.plugins = self.network.plugins.get(plugins).filter(|kept| !kept.is_empty())?.to_vec();
        if let Some(list) = part.network.config.as_object_mut().filter(|_| self.network.is_list) {
            let configs: Vec<_> = part.network.plugins.iter().map(|plugin| plugin.config.clone()).collect();
            json::set(list, "plugins", configs);
        }
        Some(part)
    }

    /// Adds this attachment's network and interface to an error.
    pub(crate) fn add_context(&self, error: Error) -> Error {
        error.within(format_args!("network {}, interface {}", self.name, self.ifname()))
    }
}

fn customise(network: Network, cni_args: &Object, device: Option<&Device>) -> Result<Network> {
    if cni_args.is_empty() && device.is_none() {
        return Ok(network);
    }
    // Setting the keys one by one would take time in proportion to the square of their number, which a pod chooses.
    let overridden: std::collections::HashSet<_> = cni_args.keys().map(|key| key.to_ascii_lowercase()).collect();
    edit_plugins(&network, |plugin| {
        if let Some(device) = device {
            json::set(plugin, "deviceID", device.id.as_str());
            json::set(plugin, "pciBusID", device.id.as_str());
        }
        if !cni_args.is_empty() {
            let mut args = take_object(plugin, "args")?;
            let mut cni = take_object(&mut args, "cni")?;
            cni.retain(|key, _| !overridden.contains(&key.to_ascii_lowercase()));
            cni.extend(cni_args.clone());
            args.insert("cni".into(), cni.into());
            plugin.insert("args".into(), args.into());
        }
        Ok(())
    })
}

/// The network with `edit` applied to each plugin's config. That is what the record and the cached result store.
pub(crate) fn edit_plugins(network: &Network, edit: impl Fn(&mut Object) -> Result<()>) -> Result<Network> {
    let mut plugins = Vec::new();
    for mut plugin in network.plugins.iter().map(|plugin| plugin.config.clone()) {
        edit(&mut plugin)?;
        plugins.push(Value::from(plugin));
    }
    if !network.is_list {
        return Network::new(plugins.pop().unwrap_or_default());
    }
    let mut list = network.config.as_object().cloned().unwrap_or_default();
    json::set(&mut list, "plugins", plugins);
    Network::new(list.into())
}

fn take_object(parent: &mut Object, key: &str) -> Result<Object> {
    match json::take(parent, key) {
        None => Ok(Object::new()),
        Some(Value::Object(object)) => Ok(object),
        Some(_) => Err(Error::config(format!("{key:?} must be an object for the pod's cni-args to be added to it"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selection::parse_networks;

    fn delegate(origin: Origin, config: Value, item: Value) -> Result<Delegate> {
        let request = parse_networks(&json!([item]).to_string(), "ns", &mut Vec::new())?.remove(0).request;
        let stdin = json!({"name": "multus", "runtimeConfig": {
            "portMappings": [{"HostPort": 80, "ContainerPort": 8, "Protocol": "tcp", "HostIP": ""}],
            "dns": {"Servers": ["192.0.2.53"]}, "cgroupPath": "/pod"}});
        let variable = |name: &str| {
            Some(match name {
                "CNI_COMMAND" => "ADD".into(),
                "CNI_ARGS" => "X=a=b;K8S_POD_NAME=p;IgnoreUnknown=1;K8S_POD_NAMESPACE=ns".into(),
                _ => "x".into(),
            })
        };
        let sandbox = sandbox_of(&Call::new(variable, stdin.to_string().into())?)?;
        Delegate::new(Network::new(config)?.into(), origin, sandbox, &request, None)
    }

    #[test]
    fn a_request_reaches_runtime_config_except_on_the_primary() {
        let config =
            json!({"name": "n", "type": "t", "capabilities": {"portMappings": true, "dns": true, "mac": true}});
        let item = json!({"name": "n", "mac": "02:00:00:00:00:01", "ips": ["10.0.0.1/24", "fd00::1"],
            "portMappings": [{"hostPort": 1, "containerPort": 2}]});
        let extra = delegate(Origin::Annotation, config.clone(), item.clone()).unwrap();
        let primary = delegate(Origin::Primary, config, item).unwrap();
        let dns = json!({"Servers": ["192.0.2.53"]});
        assert_eq!(
            json!(extra.attachment.capability_args),
            json!({"dns": dns, "mac": "02:00:00:00:00:01", "portMappings": [{"hostPort": 1, "containerPort": 2}]})
        );
        assert_eq!(
            json!(primary.attachment.capability_args),
            json!({"dns": dns, "portMappings": [{"hostPort": 80, "containerPort": 8, "protocol": "tcp"}]})
        );
        assert_eq!(
            primary.attachment_for_add().unwrap().args.to_string(),
            "IgnoreUnknown=true;K8S_POD_NAMESPACE=ns;K8S_POD_NAME=p;X=a=b;MAC=02:00:00:00:00:01;IP=10.0.0.1/24,fd00::1"
        );
    }

    #[test]
    fn cni_args_merge_into_every_plugin_and_the_pod_wins() {
        let item = json!({"name": "n", "cni-args": {"a": "pod"}});
        let own = json!({"type": "t", "args": {"other": 1, "cni": {"A": "nad", "b": 2}}});
        let list = json!({"name": "n", "plugins": [own, {"type": "u"}]});
        let plugins = delegate(Origin::Annotation, list, item.clone()).unwrap().network.plugins;
        assert_eq!(plugins[0].config["args"], json!({"other": 1, "cni": {"a": "pod", "b": 2}}));
        assert_eq!(plugins[1].config["args"], json!({"cni": {"a": "pod"}}));
        let error = delegate(Origin::Annotation, json!({"name": "n", "type": "t", "args": "x"}), item).unwrap_err();
        assert!(error.msg.starts_with("\"args\" must be an object"), "{error}");
    }
}
