//! The Go types that cross the socket, and their translation.

use std::net::IpAddr;
use std::time::Duration;

use braid_cni::{Call, CniResult, Code, Dns, Error, IpConfig, Result, Route, Verb, Version};
use ipnet::IpNet;

use super::gob::{Type, Value};

/// That of the first plugin which prepares a link for IPv6, and can read such a result.
const REVISION: u64 = 2;

pub(super) const REQUEST: Type = Type::Struct("Request", &[("ServiceMethod", Type::String), ("Seq", Type::Uint)]);
pub(super) const RESPONSE: Type = Type::Struct(
    "Response",
    &[("ServiceMethod", Type::String), ("Seq", Type::Uint), ("Error", Type::String), ("Code", Type::Uint)],
);
pub(super) const NOTHING: Type = Type::Struct("", &[]);
pub(super) const ARGUMENTS: Type = Type::Struct(
    "CmdArgs",
    &[
        ("ContainerID", Type::String),
        ("Netns", Type::String),
        ("IfName", Type::String),
        ("Args", Type::String),
        ("StdinData", Type::Bytes),
        ("TimeoutMillis", Type::Uint),
        ("Revision", Type::Uint),
    ],
);
pub(super) const RESULT: Type = Type::Struct(
    "Result",
    &[("CNIVersion", Type::String), ("IPs", Type::Slice(&IP)), ("Routes", Type::Slice(&ROUTE)), ("DNS", DNS)],
);
const NET: Type = Type::Struct("IPNet", &[("IP", Type::Bytes), ("Mask", Type::Bytes)]);
const IP: Type = Type::Struct("IPConfig", &[("Address", NET), ("Gateway", Type::Bytes)]);
const ROUTE: Type =
    Type::Struct("Route", &[("Dst", NET), ("GW", Type::Bytes), ("Priority", Type::Int), ("Scope", Type::Int)]);
const STRINGS: Type = Type::Slice(&Type::String);
const DNS: Type = Type::Struct("DNS", &[("Nameservers", STRINGS), ("Domain", Type::String), ("Search", STRINGS)]);

pub(super) fn arguments(call: &Call, timeout: Duration) -> Value {
    // The daemon has another working directory.
    let netns = std::path::absolute(&call.netns).unwrap_or_default();
    // A release needs only the name, and upstream's daemon would refuse it over any flaw in the rest.
    let config = match call.verb {
        Verb::Del => serde_json::json!({"name": call.network}).to_string().into_bytes(),
        _ => call.stdin.clone(),
    };
    Value::record([
        ("ContainerID", call.container_id.as_str().into()),
        ("Netns", netns.to_string_lossy().as_ref().into()),
        ("IfName", call.ifname.as_str().into()),
        ("Args", call.raw_args.as_str().into()),
        ("StdinData", Value::Bytes(config)),
        // Zero would read as no timeout.
        ("TimeoutMillis", Value::Uint(timeout.as_millis().try_into().unwrap_or(u64::MAX).max(1))),
        ("Revision", Value::Uint(REVISION)),
    ])
}

pub(super) fn read_timeout(arguments: &Value) -> Option<Duration> {
    Some(Duration::from_millis(arguments.field("TimeoutMillis").uint())).filter(|timeout| !timeout.is_zero())
}

pub(super) fn is_current(arguments: &Value) -> bool {
    arguments.field("Revision").uint() >= REVISION
}

pub(super) fn read_call(verb: Verb, arguments: &Value) -> Result<Call> {
    let variable = |name: &str| match name {
        "CNI_COMMAND" => Some(verb.to_string()),
        "CNI_CONTAINERID" => Some(arguments.field("ContainerID").text()),
        "CNI_NETNS" => Some(arguments.field("Netns").text()),
        "CNI_IFNAME" => Some(arguments.field("IfName").text()),
        "CNI_ARGS" => Some(arguments.field("Args").text()),
        // An empty list: the daemon runs no plugins.
        "CNI_PATH" => Some(":".to_owned()),
        _ => None,
    };
    Call::new(variable, arguments.field("StdinData").bytes().to_vec())
}

pub(super) fn result(result: &CniResult) -> Value {
    let ip = |ip: &IpConfig| Value::record([("Address", net(ip.address)), ("Gateway", address(ip.gateway))]);
    let route = |route: &Route| {
        Value::record([
            ("Dst", net(route.dst)),
            ("GW", address(route.gw)),
            ("Priority", Value::Int(route.priority.into())),
            ("Scope", Value::Int(route.scope.unwrap_or(0).into())),
        ])
    };
    let strings = |list: &[String]| Value::List(list.iter().map(|text| text.as_str().into()).collect());
    let Dns { nameservers, domain, search, .. } = &result.dns;
    let dns = [("Nameservers", strings(nameservers)), ("Domain", domain.as_str().into()), ("Search", strings(search))];
    Value::record([
        // Go's plugin converts from the version named here, and its older releases know none later.
        ("CNIVersion", Version::V1_0_0.as_str().into()),
        ("IPs", Value::List(result.ips.iter().map(ip).collect())),
        ("Routes", Value::List(result.routes.iter().map(route).collect())),
        ("DNS", Value::record(dns)),
    ])
}

pub(super) fn read_result(result: &Value) -> Result<CniResult> {
    let ip = |ip: &Value| {
        Ok(IpConfig {
            interface: None,
            address: read_net(ip.field("Address"))?,
            gateway: read_address(ip.field("Gateway")),
        })
    };
    let route = |route: &Value| {
        Ok(Route {
            priority: route.field("Priority").int().try_into().unwrap_or(0),
            scope: route.field("Scope").int().try_into().ok().filter(|scope| *scope != 0),
            ..Route::new(read_net(route.field("Dst"))?, read_address(route.field("GW")))
        })
    };
    let dns = result.field("DNS");
    let strings = |name| dns.field(name).list().iter().map(Value::text).collect();
    Ok(CniResult {
        interfaces: Vec::new(),
        ips: result.field("IPs").list().iter().map(ip).collect::<Result<_>>()?,
        routes: result.field("Routes").list().iter().map(route).collect::<Result<_>>()?,
        dns: Dns {
            nameservers: strings("Nameservers"),
            domain: dns.field("Domain").text(),
            search: strings("Search"),
            options: Vec::new(),
        },
    })
}

fn address(ip: Option<IpAddr>) -> Value {
    match ip {
        Some(IpAddr::V4(ip)) => Value::Bytes(ip.octets().into()),
        Some(IpAddr::V6(ip)) => Value::Bytes(ip.octets().into()),
        None => Value::Zero,
    }
}

fn net(net: IpNet) -> Value {
    Value::record([("IP", address(Some(net.addr()))), ("Mask", address(Some(net.netmask())))])
}

/// Go holds an IPv4 address in 4 bytes, or mapped into 16.
fn read_address(value: &Value) -> Option<IpAddr> {
    let short = <[u8; 4]>::try_from(value.bytes()).map(IpAddr::from);
    short.or_else(|_| <[u8; 16]>::try_from(value.bytes()).map(|long| IpAddr::from(long).to_canonical())).ok()
}

fn read_net(value: &Value) -> Result<IpNet> {
    let mask = Some(value.field("Mask").bytes()).filter(|mask| matches!(mask.len(), 4 | 16)).unwrap_or_default();
    let net = read_address(value.field("IP")).and_then(|ip| {
        // An IPv4 mask is the last 4 bytes of either length.
        let mask =
            if ip.is_ipv4() { IpAddr::from(*mask.last_chunk::<4>()?) } else { IpAddr::from(*mask.last_chunk::<16>()?) };
        IpNet::with_netmask(ip, mask).ok()
    });
    net.ok_or_else(|| Error::new(Code::DECODING, "the DHCP daemon's answer has an invalid address or mask"))
}
