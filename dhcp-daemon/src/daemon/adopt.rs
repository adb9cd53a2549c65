//! Finds the leases that upstream's daemon held. It keeps no file, but runtimes cache each ADD's arguments and
//! result, which is enough to rebuild the client id and ask the server to confirm the address.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use braid_cni::runtime::{Cache, Cached};
use braid_cni::{CniResult, IpConfig, Result, json};
use braid_host::file;
use braid_host::root::HostRoot;
use braid_netconf::dhcp::{self, Config};
use serde_json::Value;

use super::leases::span;
use crate::interface::Interface;
use crate::lease::{IpSettings, LeaseState};
use crate::options;
use crate::store::{AttachmentKey, Owner, Record, pod_name};

/// Both are paths on the host.
#[derive(Debug, Clone)]
pub(super) struct ResultCaches {
    /// The runtime's state directory. Multus has its own inside it.
    pub(super) dir: PathBuf,
    /// This daemon's socket. A network that names another belongs to another daemon.
    pub(super) socket: PathBuf,
}

impl ResultCaches {
    /// A record for each cached DHCPv4 address that is still on its interface and not `known`. Blocks.
    pub(super) fn unrecorded_leases(&self, host: &HostRoot, known: impl Fn(&AttachmentKey) -> bool) -> Vec<Record> {
        let top = host.locate(&self.dir);
        let dirs = file::list(&top).unwrap_or_default().into_iter().filter(|dir| dir.is_dir()).chain([top]);
        let entries = dirs.flat_map(|dir| {
            Cache::under(&dir).list(None).inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()
        });
        let unrecorded = |entry: Cached| {
            let config = self.own_config(host, &entry)?;
            let (container_id, ifname) = (entry.attachment.container_id.clone(), entry.attachment.ifname.clone());
            let key = Some(AttachmentKey { container_id, network: entry.network.name.clone(), ifname })
                .filter(|key| !known(key))?;
            let _span = span(&key, &pod_name(&entry.attachment.args)).entered();
            record(host, key, &config, &entry).inspect_err(|error| tracing::info!("not adopted: {error}")).ok()?
        };
        entries.filter_map(unrecorded).collect()
    }

    fn own_config(&self, host: &HostRoot, entry: &Cached) -> Option<Value> {
        // A container that mounts only some of the host's directories does not show that these two are one.
        let plain = |path: &std::path::Path| {
            let path = host.canonical(path);
            path.strip_prefix("/var/run").map_or_else(|_| path.clone(), |rest| PathBuf::from("/run").join(rest))
        };
        entry.network.plugins.iter().map(|plugin| Value::Object(plugin.config.clone())).find(|config| {
            let kind = dhcp::ipam(config).as_object().and_then(|ipam| json::get(ipam, "type"));
            kind.is_some_and(|kind| kind == "dhcp") && plain(&dhcp::socket_path(config)) == plain(&self.socket)
        })
    }
}

fn record(host: &HostRoot, key: AttachmentKey, config: &Value, entry: &Cached) -> Result<Option<Record>> {
    let Cached { attachment, result, .. } = entry;
    // Older runtimes do not cache the namespace, but the result names it.
    let in_result = result.interfaces.iter().find(|link| link.name == key.ifname && !link.sandbox.is_empty());
    let Some(netns) = Some(&attachment.netns).filter(|path| !path.is_empty()).or(in_result.map(|link| &link.sandbox))
    else {
        return Ok(None);
    };
    let (interface, opened) = Interface::find(host, netns, &key.ifname)?;
    let config = Config::parse(config, &mut Vec::new())?.with_upstreams_client_id();
    let profile = options::profile(&config, &key, &attachment.args)?;
    for ip in &result.ips {
        if ip.address.addr().is_ipv4() && opened.has(ip.address)? {
            let mac = in_result.and_then(|link| link.mac.parse::<braid_cni::Mac>().ok()?.as_bytes().try_into().ok());
            let owner = Owner::new(key, &attachment.args, interface.behind_dummy(&opened)?, profile, mac);
            return Ok(Some(Record::new(owner, ip_settings(ip, result), LeaseState::Adopted)));
        }
    }
    Ok(None)
}

fn ip_settings(ip: &IpConfig, result: &CniResult) -> IpSettings {
    let routes = result.routes.iter().filter(|route| route.dst.addr().is_ipv4());
    let routes = routes.map(|route| (route.dst, route.gw.or(ip.gateway).filter(IpAddr::is_ipv4)));
    IpSettings {
        address: ip.address,
        autoconfigured: false,
        gateway: ip.gateway.filter(IpAddr::is_ipv4),
        routes: routes
            .map(|(destination, router)| (destination, router.unwrap_or(Ipv4Addr::UNSPECIFIED.into())))
            .collect(),
        nameservers: vec![],
        domain: None,
        search: vec![],
    }
}
