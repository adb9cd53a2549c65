//! `default-route`: moving a pod's default routes to the attachments that ask for them.

use std::net::IpAddr;

use braid_cni::{CniResult, Error, Result};
use braid_netlink::{MAIN_TABLE, Netlink, Route};

use crate::delegate::Delegate;

/// Follows a pod's default routes while its networks are added, one after another.
///
/// Unwanted routes go right after the ADD that made them, so that the next plugin finds none in its way. Which families
/// an empty `default-route` claims is known only once that attachment exists, so the others' routes are set aside and
/// come back at the end if nothing took their place.
pub(crate) struct DefaultRoutes<'a> {
    pod: &'a Netlink,
    named: Vec<IpAddr>,
    has_empty_request: bool,
    kept: Vec<Route>,
    removed: Vec<Route>,
}

impl<'a> DefaultRoutes<'a> {
    /// `None` unless one of `delegates` has a `default-route`.
    pub(crate) fn new(pod: &'a Netlink, delegates: &[Delegate]) -> Option<Self> {
        let requests: Vec<_> = delegates.iter().filter_map(|each| each.default_route.clone()).collect();
        let has_empty_request = requests.iter().any(Vec::is_empty);
        let default_routes = Self { pod, named: requests.concat(), has_empty_request, kept: vec![], removed: vec![] };
        (!requests.is_empty()).then_some(default_routes)
    }

    /// Deals with the default routes that have appeared since the last call, which are those of `added`.
    pub(crate) fn update(&mut self, added: Option<&Delegate>) -> Result<()> {
        let request = added.and_then(|delegate| delegate.default_route.as_deref());
        for route in self.pod.routes(MAIN_TABLE).map_err(Error::other)? {
            let same = |kept: &Route| {
                (kept.destination, kept.link, kept.gateway) == (route.destination, route.link, route.gateway)
            };
            if !route.is_default() || self.kept.iter().any(same) {
                continue;
            }
            let named = self.is_named(route.destination.addr());
            if !named && request.is_some_and(<[_]>::is_empty) {
                self.kept.push(route);
            } else if named || self.has_empty_request {
                self.pod.delete_route(&route).map_err(Error::other)?;
                self.removed.push(route);
            }
        }
        let Some(delegate) = added else { return Ok(()) };
        for gateway in request.unwrap_or_default() {
            let route = Route::default_via(*gateway, self.pod.link(delegate.ifname()).map_err(Error::other)?.index);
            let unusable = |error| Error::config(format!("default-route {gateway} cannot be used: {error}"));
            self.pod.add_route(&route).map_err(unusable)?;
            self.kept.push(route);
        }
        Ok(())
    }

    /// Puts back the routes of each family that is left without a default route.
    pub(crate) fn finish(&mut self) -> Result<()> {
        for route in std::mem::take(&mut self.removed) {
            if !self.is_claimed(route.destination.addr()) {
                self.pod.add_route(&route).map_err(Error::other)?;
            }
        }
        Ok(())
    }

    /// Puts back every route, after the attachment that was to replace them has been undone.
    pub(crate) fn restore(&mut self) -> Result<()> {
        self.kept.clear();
        self.finish()
    }

    /// A delegate's result with the default routes that it really has, so that a later CHECK passes.
    pub(crate) fn corrected_result(&self, delegate: &Delegate, result: &CniResult) -> CniResult {
        let keeps_own_routes = delegate.default_route.as_ref().is_some_and(Vec::is_empty);
        let mut corrected = result.clone();
        corrected.routes.retain(|route| {
            let is_default = route.dst.prefix_len() == 0 && route.table.is_none_or(|table| table == MAIN_TABLE);
            let family = route.dst.addr();
            !is_default || !self.is_claimed(family) || (keeps_own_routes && !self.is_named(family))
        });
        for gateway in delegate.default_route.iter().flatten() {
            corrected.routes.push(braid_cni::Route::new(Route::default_via(*gateway, 0).destination, Some(*gateway)));
        }
        corrected
    }

    fn is_named(&self, family: IpAddr) -> bool {
        self.named.iter().any(|gateway| gateway.is_ipv4() == family.is_ipv4())
    }

    fn is_claimed(&self, family: IpAddr) -> bool {
        self.kept.iter().any(|route| route.destination.addr().is_ipv4() == family.is_ipv4())
    }
}
