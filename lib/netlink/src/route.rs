//! Routes.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute};
pub use netlink_packet_route::route::RouteScope as Scope;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteProtocol, RouteType, RouteVia,
};
use nix::errno::Errno;
use nix::libc::{
    RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_MULTIPATH, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE, RTN_UNICAST,
};

use crate::error::ignore_errors;
use crate::{Netlink, Result, attribute};

const RTA_VIA: u16 = 18;
const RTAX_MTU: u16 = 2;
const RTAX_ADVMSS: u16 = 8;
const RTNH_F_ONLINK: u8 = 4;

pub const MAIN_TABLE: u32 = 254;
pub(crate) const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];

/// A unicast route with one next hop. A multipath route is listed as one of these for each hop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNet,
    /// The index of the outgoing link.
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// The preferred source address.
    pub source: Option<IpAddr>,
    pub table: u32,
    /// The metric; 0 is the family's default.
    pub priority: u32,
    pub scope: Scope,
    /// Who made it, by the kernel's numbers (`RTPROT_*`).
    pub protocol: u8,
    /// The gateway is on the link although no subnet says so.
    pub onlink: bool,
    pub mtu: Option<u32>,
    pub advmss: Option<u32>,
}

impl Route {
    /// A route in the main table, as `ip route add DESTINATION dev LINK scope global` would make it.
    pub fn new(destination: IpNet, link: u32) -> Self {
        Self {
            destination,
            link,
            gateway: None,
            source: None,
            table: MAIN_TABLE,
            priority: 0,
            scope: Scope::Universe,
            protocol: RouteProtocol::Boot.into(),
            onlink: false,
            mtu: None,
            advmss: None,
        }
    }

    /// The default route of the gateway's family.
    pub fn default_via(gateway: IpAddr, link: u32) -> Self {
        let everything = if gateway.is_ipv4() { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) };
        Self { gateway: Some(gateway), ..Self::new(everything, link) }
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }

    fn message(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        let header = &mut message.header;
        header.address_family = family(self.destination.addr());
        header.destination_prefix_length = self.destination.prefix_len();
        header.protocol = self.protocol.into();
        header.scope = self.scope;
        header.kind = RouteType::Unicast;
        header.flags.set(RouteFlags::Onlink, self.onlink);
        let metrics: Vec<_> =
            self.mtu.map(RouteMetric::Mtu).into_iter().chain(self.advmss.map(RouteMetric::Advmss)).collect();
        let attributes = [
            Some(RouteAttribute::Destination(route_address(self.destination.network()))),
            Some(RouteAttribute::Table(self.table)),
            Some(RouteAttribute::Oif(self.link)),
            self.gateway.map(|gateway| match gateway {
                IpAddr::V6(ip) if self.destination.addr().is_ipv4() => RouteAttribute::Via(RouteVia::Inet6(ip)),
                _ => RouteAttribute::Gateway(route_address(gateway)),
            }),
            self.source.map(|source| RouteAttribute::PrefSource(route_address(source))),
            (self.priority != 0).then_some(RouteAttribute::Priority(self.priority)),
            (!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        message
    }

    /// Reads a `struct rtmsg` and its attributes. `None` unless it is a unicast route of `family`.
    fn parse(payload: &[u8], family: AddressFamily) -> Option<Vec<Self>> {
        let (&[found_family, prefix_len, _, _, table, protocol, scope, kind, flags @ ..], attributes) =
            payload.split_first_chunk::<12>()?;
        if found_family != u8::from(family) || kind != RTN_UNICAST {
            return None;
        }
        let ip = |kind| attribute::find(attributes, &[kind]).and_then(attribute::ip);
        let word = |path: &[u16]| attribute::word(attributes, path);
        let unspecified = if family == AddressFamily::Inet { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
        let route = Self {
            destination: IpNet::new(ip(RTA_DST).unwrap_or(unspecified), prefix_len).ok()?,
            link: word(&[RTA_OIF]).unwrap_or_default(),
            gateway: gateway(attributes),
            source: ip(RTA_PREFSRC),
            table: word(&[RTA_TABLE]).unwrap_or(table.into()),
            priority: word(&[RTA_PRIORITY]).unwrap_or_default(),
            scope: scope.into(),
            protocol,
            onlink: u32::from_ne_bytes(flags) & u32::from(RTNH_F_ONLINK) != 0,
            mtu: word(&[RTA_METRICS, RTAX_MTU]),
            advmss: word(&[RTA_METRICS, RTAX_ADVMSS]),
        };
        let Some(mut hops) = attribute::find(attributes, &[RTA_MULTIPATH]) else { return Some(vec![route]) };
        let mut routes = Vec::new();
        // Each is a `struct rtnexthop`, whose length includes the attributes that follow it.
        while let Some(&[length_0, length_1, flags, _, link @ ..]) = hops.first_chunk::<8>() {
            let length = usize::from(u16::from_ne_bytes([length_0, length_1]));
            let (link, onlink) = (u32::from_ne_bytes(link), flags & RTNH_F_ONLINK != 0);
            routes.push(Self { link, onlink, gateway: gateway(hops.get(8..length)?), ..route.clone() });
            hops = hops.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Some(routes)
    }
}

/// A gateway of the other family comes after two bytes that name its own.
fn gateway(attributes: &[u8]) -> Option<IpAddr> {
    let via = || attribute::find(attributes, &[RTA_VIA])?.get(2..);
    attribute::find(attributes, &[RTA_GATEWAY]).or_else(via).and_then(attribute::ip)
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.destination)?;
        if let Some(gateway) = self.gateway {
            write!(f, " via {gateway}")?;
        }
        if self.table != MAIN_TABLE {
            write!(f, " table {}", self.table)?;
        }
        Ok(())
    }
}

impl Netlink {
    /// The unicast routes of one table, IPv4 first.
    pub fn routes(&self, table: u32) -> Result<Vec<Route>> {
        let mut routes = self.list_routes(Some(table))?;
        routes.retain(|route| route.table == table);
        Ok(routes)
    }

    /// The unicast routes of every table.
    pub fn all_routes(&self) -> Result<Vec<Route>> {
        self.list_routes(None)
    }

    /// The route that a packet to `destination` would take, if any.
    pub fn route_to(&self, destination: IpAddr) -> Result<Option<Route>> {
        let operation = format!("looking up the route to {destination}");
        let mut request = RouteMessage::default();
        request.header.address_family = family(destination);
        request.header.destination_prefix_length = IpNet::from(destination).prefix_len();
        request.attributes.push(RouteAttribute::Destination(route_address(destination)));
        match self.request(&operation, &GetRoute(request), 0) {
            Ok(answers) => Ok(unicast(&answers, family(destination)).next()),
            Err(error) if matches!(error.errno(), Some(Errno::ENETUNREACH | Errno::EHOSTUNREACH)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Adds a route even if another leads to the same destination, as `ip route prepend` does. Only an identical
    /// one gives `EEXIST`.
    pub fn add_route(&self, route: &Route) -> Result<()> {
        self.change(&format!("adding route {route}"), &NewRoute(route.message()), NLM_F_CREATE)
    }

    /// Like [`add_route`](Self::add_route), but behind the others, as `ip route append` does.
    pub fn append_route(&self, route: &Route) -> Result<()> {
        self.change(&format!("adding route {route}"), &NewRoute(route.message()), NLM_F_CREATE | NLM_F_APPEND)
    }

    /// Adds a route in place of any with the same destination, table and priority.
    pub fn replace_route(&self, route: &Route) -> Result<()> {
        self.change(&format!("setting route {route}"), &NewRoute(route.message()), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Succeeds if the route is already gone. Deleting the first hop of an IPv4 multipath route deletes them all.
    pub fn delete_route(&self, route: &Route) -> Result<()> {
        // These values match any route; the kernel would otherwise compare them too.
        let pattern = Route { scope: Scope::NoWhere, protocol: 0, mtu: None, advmss: None, ..route.clone() };
        let deleted = self.change(&format!("deleting route {route}"), &DelRoute(pattern.message()), 0);
        ignore_errors(deleted, &[Errno::ESRCH, Errno::ENODEV])
    }

    fn list_routes(&self, table: Option<u32>) -> Result<Vec<Route>> {
        let operation = "listing routes";
        let mut routes = Vec::new();
        for family in FAMILIES {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            request.attributes.extend(table.map(RouteAttribute::Table));
            match self.dump(operation, &GetRoute(request)) {
                Ok(answers) => routes.extend(unicast(&answers, family)),
                // A table exists only once it has had a route.
                Err(error) if error.errno() == Some(Errno::ENOENT) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(routes)
    }
}

fn unicast(answers: &[Vec<u8>], family: AddressFamily) -> impl Iterator<Item = Route> {
    answers.iter().filter_map(move |payload| Route::parse(payload, family)).flatten()
}

pub(crate) fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn route_address(ip: IpAddr) -> RouteAddress {
    match ip {
        IpAddr::V4(ip) => RouteAddress::Inet(ip),
        IpAddr::V6(ip) => RouteAddress::Inet6(ip),
    }
}
