//! `keepClusterRoutes` in a sandbox's life: ADD, hot-plug, unplug, and a change of the cluster's ranges.

use std::time::Duration;

use braid_cni::{CniResult, Error, Result};
use braid_netconf::cluster_routes::{KEY, is_requested};
use braid_netlink::{MAIN_TABLE, Netlink, Route};
use ipnet::IpNet;

use super::Engine;
use super::add::AttachError;
use crate::api::Importance;
use crate::cluster_routes::{self, Interface, Role, ranges};
use crate::delegate::{Delegate, Origin};

impl Engine<'_> {
    /// Gives a running pod the routes and rules that its networks need, and does nothing if none has the key.
    ///
    /// It is idempotent, and needs no API server. Call it with all of the sandbox's `delegates` once an interface has
    /// its addresses and routes, including its `default-route`.
    pub(super) fn apply_cluster_routes(&self, netlink: &Netlink, delegates: &[Delegate]) -> Result<()> {
        if !delegates.iter().any(has_key) {
            return Ok(());
        }
        let ranges = self.cluster_ranges(Importance::Optional);
        let ranges =
            ranges.inspect_err(|error| tracing::warn!("the pod keeps the cluster routes that it has: {error}"));
        self.apply_with_ranges(netlink, delegates, ranges.ok().as_deref())
    }

    /// The cluster's ranges, if one of the networks that are about to be added has the key.
    pub(super) fn cluster_ranges_for(&self, added: &[Delegate]) -> Result<Option<Vec<IpNet>>> {
        for delegate in added {
            is_requested(&delegate.network).map_err(|error| delegate.add_context(error))?;
        }
        let resolve = |delegate: &Delegate| self.cluster_ranges(self.required()).map_err(|e| delegate.add_context(e));
        added.iter().find(|each| has_key(each)).map(resolve).transpose()
    }

    pub(super) fn apply_with_ranges(
        &self,
        netlink: &Netlink,
        delegates: &[Delegate],
        ranges: Option<&[IpNet]>,
    ) -> Result<()> {
        let interfaces = self.interfaces(netlink, delegates)?;
        let displaced = cluster_routes::apply(netlink, &interfaces, ranges).map_err(kernel_error)?;
        self.correct_results(netlink, delegates, &displaced, |result, route| {
            result.routes.retain(|listed| !is_listed_as(listed, route));
        })
    }

    /// Runs `attach`, which adds `new` to a running pod. `all` has `new` as its last.
    ///
    /// The cluster's routes come first, so that the pod stays in its cluster while a DHCP server takes its time.
    pub(super) fn plug_keeping_cluster_routes(
        &self,
        netlink: &Netlink,
        new: &Delegate,
        all: &[Delegate],
        attach: impl FnOnce() -> Result<CniResult, AttachError>,
    ) -> Result<CniResult, AttachError> {
        let untouched = |error| AttachError { error, leftover: None };
        let ranges = self.cluster_ranges_for(std::slice::from_ref(new)).map_err(untouched)?;
        if !all.iter().any(has_key) {
            return attach();
        }
        let apply = || {
            let applied = match &ranges {
                Some(ranges) => self.apply_with_ranges(netlink, all, Some(ranges)),
                None => self.apply_cluster_routes(netlink, all),
            };
            applied.map_err(|error| new.add_context(error))
        };
        let outcome = apply().map_err(untouched).and_then(|()| attach()).and_then(|result| {
            let undo = |error| AttachError { error, leftover: self.detach(new).err().map(|_| new.clone().into()) };
            apply().map(|()| result).map_err(undo)
        });
        let others = all.split_last().map_or(all, |(_, others)| others);
        if let Some(Err(error)) = outcome.is_err().then(|| self.restore_routes(netlink, others)) {
            tracing::error!("cannot restore the pod's routes: {error}");
        }
        outcome
    }

    /// Follows the removal of networks from a running pod, which had `before` and now has `remaining`.
    pub(super) fn restore_routes_after_unplug(&self, before: &[Delegate], remaining: &[Delegate]) -> Result<()> {
        match before.iter().find(|each| has_key(each)).map(|each| &each.attachment.netns) {
            Some(netns) if self.is_alive(netns) => self.restore_routes(&self.open_netns(netns)?, remaining),
            _ => Ok(()),
        }
    }

    /// Brings a running pod's routes in line with the cluster's ranges. It fails, and does not wait, if a call for the
    /// sandbox is in progress.
    pub(crate) fn update_cluster_ranges(&self, container_id: &str) -> Result<()> {
        let requesting = || {
            let delegates = self.store.load_by_id(container_id)?.delegates;
            Ok::<_, Error>(Some(delegates).filter(|delegates| delegates.iter().any(has_key)))
        };
        if requesting()?.is_none() {
            return Ok(());
        }
        let ranges = self.cluster_ranges(Importance::Optional)?;
        let _lock = self.store.lock(container_id, Duration::ZERO)?;
        let delegates = requesting()?.unwrap_or_default();
        let Some(first) = delegates.first().filter(|first| self.is_alive(&first.attachment.netns)) else {
            return Ok(());
        };
        let netlink = self.open_netns(&first.attachment.netns)?;
        let interfaces = self.interfaces(&netlink, &delegates)?;
        let Some(primary) = interfaces.iter().find(|each| each.role == Role::Primary) else { return Ok(()) };
        cluster_routes::update_ranges(&netlink, primary, &ranges).map_err(kernel_error)
    }

    /// CHECK of what [`Self::apply_cluster_routes`] made. Ranges that cannot be learnt now are not checked.
    pub(super) fn check_cluster_routes(&self, delegates: &[Delegate]) -> Result<()> {
        let Some(first) = delegates.iter().find(|each| has_key(each)) else { return Ok(()) };
        let netlink = self.open_netns(&first.attachment.netns)?;
        let mut interfaces = self.interfaces(&netlink, delegates)?;
        // One that a router has advertised since the ADD never had a rule.
        let results = delegates.iter().filter_map(|each| self.result_of(each));
        let assigned: Vec<_> = results.flat_map(|result| result.ips).map(|ip| ip.address.addr()).collect();
        interfaces.iter_mut().for_each(|each| each.addresses.retain(|address| assigned.contains(address)));
        let ranges = self.cluster_ranges(Importance::Optional).unwrap_or_default();
        match cluster_routes::find_missing(&netlink, &interfaces, &ranges).map_err(kernel_error)? {
            Some(missing) => Err(Error::other(format!("{missing} is missing; recreate the pod")).within(KEY)),
            None => Ok(()),
        }
    }

    fn cluster_ranges(&self, importance: Importance) -> Result<Vec<IpNet>> {
        let discover = || self.api.map_or(Ok(Vec::new()), |api| api.service_ranges(importance));
        ranges::resolve(self.settings, || discover().map_err(|error| error.within(KEY)))
    }

    fn restore_routes(&self, netlink: &Netlink, remaining: &[Delegate]) -> Result<()> {
        let interfaces = self.interfaces(netlink, remaining)?;
        let restored = cluster_routes::restore_default_routes(netlink, &interfaces).map_err(kernel_error)?;
        if remaining.iter().any(has_key) {
            self.apply_with_ranges(netlink, remaining, None)?;
        } else {
            cluster_routes::remove(netlink).map_err(kernel_error)?;
        }
        self.correct_results(netlink, remaining, &restored, |result, route| {
            if !result.routes.iter().any(|listed| is_listed_as(listed, route)) {
                result.routes.push(braid_cni::Route::new(route.destination, route.gateway));
            }
        })
    }

    /// Those whose link exists. A port of a bridge or a VRF is not routed by the main table, and is left out.
    fn interfaces(&self, netlink: &Netlink, delegates: &[Delegate]) -> Result<Vec<Interface>> {
        let on_links = netlink.all_addresses().map_err(kernel_error)?;
        let mut interfaces = Vec::new();
        for delegate in delegates.iter().filter(|each| each.origin != Origin::Auxiliary) {
            let link = netlink.find_link(delegate.ifname()).map_err(kernel_error)?;
            let Some(link) = link.filter(|link| link.controller.is_none()) else { continue };
            let ips = self.result_of(delegate).unwrap_or_default().ips;
            // The result also has an address whose lease is lost for now, and the link one that a router advertised.
            let on_link = on_links.iter().filter(|address| address.link == link.index && address.global);
            let mut addresses: Vec<_> = on_link
                .map(|address| address.net)
                .chain(ips.iter().map(|ip| ip.address))
                .map(|net| net.addr())
                .collect();
            addresses.sort();
            addresses.dedup();
            let role = match delegate.origin {
                Origin::Primary => Role::Primary,
                _ if has_key(delegate) => Role::KeepsClusterRoutes,
                _ => Role::Other,
            };
            let (gateways, default_route) =
                (ips.iter().filter_map(|ip| ip.gateway).collect(), delegate.default_route.clone());
            interfaces.push(Interface { role, link: link.index, addresses, gateways, default_route });
        }
        Ok(interfaces)
    }

    /// Applies `edit` to the cached result of each route's network, so that a later CHECK passes.
    fn correct_results(
        &self,
        netlink: &Netlink,
        delegates: &[Delegate],
        routes: &[Route],
        edit: impl Fn(&mut CniResult, &Route),
    ) -> Result<()> {
        if routes.is_empty() {
            return Ok(());
        }
        for delegate in delegates.iter().filter(|each| each.origin != Origin::Auxiliary) {
            let link = netlink.find_link(delegate.ifname()).map_err(kernel_error)?;
            let cached = self.runtime.cache.get(&delegate.network.name, &delegate.attachment);
            let Some((link, cached)) = link.zip(cached) else { continue };
            let mut corrected = cached.result.clone();
            routes.iter().filter(|route| route.link == link.index).for_each(|route| edit(&mut corrected, route));
            if corrected != cached.result {
                self.runtime.cache.put(&cached.network, &cached.attachment, &corrected)?;
            }
        }
        Ok(())
    }
}

/// Copies the default routes aside during an ADD, before `default-route` or a later plugin removes any.
pub(super) fn save_default_routes(netlink: &Netlink) -> Result<()> {
    cluster_routes::save_default_routes(netlink).map_err(kernel_error)
}

/// The key means nothing on the primary itself. A value of the wrong type has been refused at ADD.
fn has_key(delegate: &Delegate) -> bool {
    !matches!(delegate.origin, Origin::Primary | Origin::Auxiliary) && is_requested(&delegate.network) == Ok(true)
}

fn is_listed_as(listed: &braid_cni::Route, route: &Route) -> bool {
    listed.dst == route.destination && listed.table.is_none_or(|table| table == MAIN_TABLE)
}

fn kernel_error(error: braid_netlink::Error) -> Error {
    Error::from(error).within(KEY)
}
