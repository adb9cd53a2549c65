//! Keeping `nodeAccess` true in a running pod. The plugin knows what should be there, so this only notices that
//! something has changed, and asks it.

use std::net::IpAddr;
use std::time::Duration;

use braid_cni::runtime::Network;
use braid_cni::{CniResult, Code, Error, Interface, Mac, Result, Verb, Version, json};
use braid_netlink::{Address, Netlink};

use super::Engine;
use super::repair::INTERFACE_BROKEN;
use crate::delegate::Delegate;
use crate::parent::{self, ParentRecord, State};
use crate::replay;

/// In a CHECK's config, it has `macvlan` and `ipvlan` restore their routes and neighbour entries.
const RESTORE_KEY: &str = "restoreNodeAccess";

/// What is remembered of one attachment from one look to the next.
#[derive(Default)]
pub(crate) struct Watched {
    netns: String,
    /// The last state in which the plugin found nothing to change.
    settled: Option<Snapshot>,
    failure: Option<Error>,
}

/// What the access depends on, and what it consists of.
#[derive(PartialEq)]
struct Snapshot {
    mac: Mac,
    parent_addresses: Vec<Address>,
    paths: Vec<Path>,
}

/// Between the node and one of the pod's addresses.
#[derive(PartialEq)]
struct Path {
    address: IpAddr,
    /// The link and the source address of the node's route.
    route: Option<(u32, Option<IpAddr>)>,
    /// The pod's neighbour entry for that source.
    node_mac: Option<Mac>,
}

impl Engine<'_> {
    /// Runs no plugin and takes no lock while nothing changes. A sandbox that is busy is left for the next look.
    pub(crate) fn keep_node_access(&self, node: &Netlink, parent: &ParentRecord, watched: &mut Watched) -> Result<()> {
        if !watched.netns.is_empty() {
            let now = self.snapshot(node, parent, &watched.netns)?;
            if now.is_none() || now == watched.settled {
                return Ok(());
            }
        }
        let _lock = match self.store.lock(&parent.container_id, Duration::ZERO) {
            Err(error) if error.code == Code::TRY_AGAIN => return Ok(()),
            other => other?,
        };
        let record = self.store.load_by_id(&parent.container_id)?;
        let is_current = |each: &&Delegate| parent::get(&self.runtime.cache, each).as_ref() == Some(parent);
        let Some(delegate) = record.delegates.iter().find(is_current) else { return Ok(()) };
        watched.netns.clone_from(&delegate.attachment.netns);
        if !self.is_running(delegate, record.identity.as_ref().or(parent.sandbox.as_ref())) {
            return Ok(());
        }
        let Some(before) = self.snapshot(node, parent, &watched.netns)? else { return Ok(()) };
        let failure = self.restore_node_access(delegate).err();
        // If the state has changed, by the plugin's hand or another's, the next look asks again.
        let after = self.snapshot(node, parent, &watched.netns)?;
        if after.as_ref() != Some(&before) {
            tracing::info!(
                sandbox = parent.container_id,
                interface = parent.ifname,
                "nodeAccess is brought up to date"
            );
        }
        watched.settled = after.filter(|after| failure.is_none() && *after == before);
        let is_new = |error: &&Error| watched.failure.as_ref() != Some(error);
        if let Some(error) = failure.as_ref().filter(is_new) {
            let (ifname, network) = (&parent.ifname, &delegate.name);
            let error = Error::other(format!("nodeAccess on {ifname} of network {network} is not restored: {error}"));
            tracing::warn!(sandbox = parent.container_id, "{error}");
            self.warning_event(delegate.pod().as_ref(), INTERFACE_BROKEN, &error);
        }
        if failure.is_none() && watched.failure.is_some() {
            let message = format!("nodeAccess on {} of network {} is restored", parent.ifname, delegate.name);
            self.normal_event(delegate.pod().as_ref(), "NodeAccessRestored", message);
        }
        watched.failure = failure;
        Ok(())
    }

    /// `None` if the link passes no traffic, or has been taken over.
    fn snapshot(&self, node: &Netlink, parent: &ParentRecord, netns: &str) -> Result<Option<Snapshot>> {
        if parent.state != State::Attached || !self.is_alive(netns) {
            return Ok(None);
        }
        let pod = self.open_netns(netns)?;
        let link = pod.link_by_index(parent.index)?.filter(|link| link.running && link.name == parent.ifname);
        let Some((link, parent_link)) = link.zip(node.link_by_index(parent.parent_index)?) else { return Ok(None) };
        let mut paths = Vec::new();
        for address in pod.addresses(&link)?.iter().filter(|each| each.global).map(|each| each.net.addr()) {
            // The kernel answers for a blackhole route with an error.
            let route = node.route_to(address).unwrap_or_default().map(|route| (route.link, route.source));
            let source = route.and_then(|(_, source)| source);
            let node_mac = source.map(|source| pod.permanent_neighbour(&link, source)).transpose()?.flatten();
            paths.push(Path { address, route, node_mac });
        }
        Ok(Some(Snapshot { mac: link.mac, parent_addresses: node.addresses(&parent_link)?, paths }))
    }

    /// The plugin is given no IPAM and no addresses, so that nothing else in its CHECK can fail or wait.
    fn restore_node_access(&self, delegate: &Delegate) -> Result<()> {
        let Delegate { network, attachment, .. } = delegate;
        let Some(mut plugin) = replay::child_plugins(network).map(|(plugin, _)| plugin.clone()) else { return Ok(()) };
        json::take(&mut plugin.config, "ipam");
        json::set(&mut plugin.config, RESTORE_KEY, true);
        let link =
            Interface { name: attachment.ifname.clone(), sandbox: attachment.netns.clone(), ..Interface::default() };
        let result = CniResult { interfaces: vec![link], ..CniResult::default() };
        let network = Network { version: network.version.max(Version::V0_4_0), ..network.clone() };
        self.runtime.run_plugin(Verb::Check, &network, &plugin, attachment, Some(&result)).map(drop)
    }
}
