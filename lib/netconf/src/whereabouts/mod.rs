//! Whereabouts: the `ipam` object of a network config, checked, and the names of the objects that it leads to.

pub mod address_set;
mod excerpt;
pub mod ipam_claim;
mod keys;
mod lenient;
pub mod names;
mod range;
mod request;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use braid_cni::{Error, Finding, Result, ip, json, quote};
use ipnet::IpNet;
use serde_json::Value;

pub use self::excerpt::ConfigExcerpt;
pub use self::keys::Keys;
use self::names::PoolId;
pub use self::range::Range;
pub use self::request::{KNOWN_ARGS, Request};

/// Each range costs writes to the API server, and no real network has more than a handful.
const MAX_RANGES: usize = 64;

/// Which objects a network wants for an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// A reservation, and a pool entry that the controller writes if it can and the node if not.
    Auto,
    /// A reservation and a pool entry, as upstream writes.
    Pool,
    /// A reservation alone.
    PerAddress,
    /// A pool entry alone: `enable_overlapping_ranges` is false.
    PoolOnly,
}

/// What decides which addresses a network issues and how they are recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    /// The CNI network's `name`.
    pub name: String,
    /// The scope in which an address is unique. Often empty.
    pub network_name: String,
    /// Each yields one address.
    pub ranges: Vec<Range>,
    pub storage: Storage,
    /// The prefix length of each node's slice, if the range is sliced.
    pub slice_length: Option<u8>,
    /// Whether the pods of a StatefulSet keep their addresses.
    pub sticky: bool,
    /// Whether a StatefulSet's replica N gets the address at position N of each range.
    pub by_ordinal: bool,
    /// Whether an address is probed for on the link before it is used.
    pub detect_conflicts: bool,
}

impl Network {
    /// Every Whereabouts network in a NetworkAttachmentDefinition's config, which may be a list of plugins.
    ///
    /// `default_name` serves if the config has no `name`. `defaults` are the keys of a flat file.
    pub fn all_in(config: &Value, default_name: &str, defaults: Option<&Keys>) -> Vec<Result<Self>> {
        let member = |key| json::get(config.as_object()?, key);
        let name = member("name").and_then(Value::as_str).filter(|name| !name.is_empty()).unwrap_or(default_name);
        let plugins = member("plugins").and_then(Value::as_array).map_or(std::slice::from_ref(config), Vec::as_slice);
        let uses_whereabouts = |plugin: &&Value| {
            let kind = ipam_of(plugin).and_then(|ipam| json::get(ipam.as_object()?, "type"));
            kind.is_some_and(|kind| kind == "whereabouts")
        };
        let parse = |plugin| {
            let mut keys = Keys::of(plugin, &mut Vec::new())?;
            defaults.into_iter().for_each(|defaults| keys.fill_from(defaults.clone()));
            keys.network(name)
        };
        plugins.iter().filter(uses_whereabouts).map(parse).collect()
    }

    /// The pool of each range. With slices, `node`'s pool lies somewhere within the one given.
    pub fn pools(&self, node: &str) -> Vec<PoolId> {
        let slice_of = self.slice_length.map(|_| node.to_owned());
        let pool = |range: &Range| PoolId {
            network_name: self.network_name.clone(),
            slice_of: slice_of.clone(),
            subnet: range.subnet(),
        };
        self.ranges.iter().map(pool).collect()
    }

    /// Whether any range applies to only some nodes.
    pub fn selects_nodes(&self) -> bool {
        self.ranges.iter().any(|range| !range.node_selector().is_empty())
    }

    /// The name of the NodeSlicePool.
    pub fn slice_pool_name(&self) -> &str {
        if self.network_name.is_empty() { &self.name } else { &self.network_name }
    }
}

/// What is wrong or suspect in the config of a plugin whose `ipam` is Whereabouts. No flat file is read.
pub fn lint(config: &Value) -> Vec<Finding> {
    let mut findings = Vec::new();
    let checked = Keys::of(config, &mut findings).and_then(|keys| {
        let network = keys.network("lint")?;
        findings.extend(keys.warnings(&network));
        findings.extend(keys.empty_range(&network).map(Finding::from));
        // The flat file that the config names may have the range.
        if network.ranges.is_empty() && !keys.configuration_path.is_empty() {
            return Ok(());
        }
        Request::new(&keys, &network, config, &braid_cni::Args::default()).map(drop)
    });
    findings.extend(checked.err().map(Finding::from));
    findings
}

/// The first of a pod's `ips` that a plugin's Whereabouts config would not reserve, yet may issue to another pod.
/// No flat file is read.
pub fn unreserved_request(config: &Value, ips: &[String]) -> Option<IpAddr> {
    let keys = Keys::of(config, &mut Vec::new()).ok().filter(|keys| keys.reserve_requested_ips != Some(true))?;
    let ranges = keys.ranges().ok()?;
    let mut addresses = ips.iter().filter_map(|text| lenient::cidr(text).ok()).map(|net| net.addr());
    addresses.find(|address| ranges.iter().any(|range| range.issues(*address)))
}

fn ipam_of(config: &Value) -> Option<&Value> {
    json::get(config.as_object()?, "ipam")
}

impl Keys {
    /// Reads the `ipam` object of a plugin's config, and notes keys that look misspelt.
    pub fn of(config: &Value, findings: &mut Vec<Finding>) -> Result<Self> {
        let ipam = ipam_of(config).ok_or_else(|| Error::config("the network config has no \"ipam\" object"))?;
        let keys: Self = json::decode_noting(ipam, "ipam", findings)?;
        if keys.r#type != "whereabouts" {
            return Err(Error::config(format!("ipam.type is {}, and must be \"whereabouts\"", quote(&keys.r#type))));
        }
        Ok(keys)
    }

    pub fn network(&self, name: &str) -> Result<Network> {
        // The longest address name has 39 characters, and the longest subnet 43.
        if !self.network_name.is_empty() && !names::is_object_name(&format!("{}-{:043}", self.network_name, 0)) {
            return Err(Error::config(format!(
                "ipam.network_name {} cannot begin an object's name; use up to 209 lower-case letters, digits, \"-\" and \".\"",
                quote(&self.network_name)
            )));
        }
        let ranges = self.ranges()?;
        let storage = match (self.storage.as_str(), self.enable_overlapping_ranges.unwrap_or(true)) {
            ("" | "auto", true) => Storage::Auto,
            ("pool", true) => Storage::Pool,
            ("" | "auto" | "pool", false) => Storage::PoolOnly,
            ("per-address", true) => Storage::PerAddress,
            ("per-address", false) => return Err(needs_reservations("storage \"per-address\"")),
            (other, _) => {
                return Err(Error::config(format!(
                    "ipam.storage {} is not \"auto\", \"pool\" or \"per-address\"",
                    quote(other)
                )));
            }
        };
        let sticky = self.sticky.unwrap_or_default();
        if sticky && storage == Storage::PoolOnly {
            return Err(needs_reservations("sticky"));
        }
        let slice_length = self.slice_length(&ranges)?;
        if sticky && slice_length.is_some() {
            return Err(Error::config("ipam.sticky cannot move an address between the slices of ipam.node_slice_size"));
        }
        if self.by_ordinal && slice_length.is_some() {
            return Err(Error::config(
                "ipam.by_ordinal gives a replica one address on any node, which ipam.node_slice_size forbids; remove one",
            ));
        }
        let detect_conflicts = self.detect_conflicts.unwrap_or_default();
        if detect_conflicts && storage == Storage::PoolOnly {
            return Err(needs_reservations("detect_conflicts"));
        }
        Ok(Network {
            name: name.to_owned(),
            network_name: self.network_name.clone(),
            ranges,
            storage,
            slice_length,
            sticky,
            by_ordinal: self.by_ordinal,
            detect_conflicts,
        })
    }

    pub(super) fn gateway(&self) -> Result<Option<IpAddr>> {
        let given = Some(self.gateway.as_str()).filter(|text| !text.is_empty());
        given.map(lenient::addr).transpose().map_err(|error| error.within("ipam.gateway"))
    }

    fn ranges(&self) -> Result<Vec<Range>> {
        if self.ip_ranges.len() > MAX_RANGES {
            return Err(Error::config(format!("ipam.ipRanges has more than the limit of {MAX_RANGES} ranges")));
        }
        let fixed_gateways = self.addresses.iter().filter_map(|address| address.gateway);
        let gateways: Vec<IpNet> = fixed_gateways.chain(self.gateway()?).map(IpNet::from).collect();
        let top = keys::RangeKeys {
            range: self.range.clone(),
            range_start: lenient::addr(&self.range_start).ok(),
            range_end: lenient::addr(&self.range_end).ok(),
            exclude: self.exclude.clone(),
            ..Default::default()
        };
        let top = (!self.range.is_empty()).then(|| range("ipam", &top, &gateways));
        let listed =
            self.ip_ranges.iter().enumerate().map(|(n, keys)| range(&format!("ipam.ipRanges[{n}]"), keys, &gateways));
        top.into_iter().chain(listed).collect()
    }

    fn slice_length(&self, ranges: &[Range]) -> Result<Option<u8>> {
        let text = &self.node_slice_size;
        let subnet = match ranges {
            [range] if !text.is_empty() => range.subnet(),
            [_, _, ..] if !text.is_empty() => {
                return Err(Error::config("ipam.node_slice_size works with one range, and this network has several"));
            }
            _ => return Ok(None),
        };
        let (shortest, longest) = (subnet.prefix_len(), subnet.max_prefix_len() - 2);
        let length = text.strip_prefix('/').unwrap_or(text).parse().ok().filter(|n| (shortest..=longest).contains(n));
        length.map(Some).ok_or_else(|| {
            Error::config(format!("ipam.node_slice_size {} is not from /{shortest} to /{longest}", quote(text)))
        })
    }

    /// The error for the first range that has no address to issue. It names the keys that took them away.
    pub fn empty_range(&self, network: &Network) -> Option<Error> {
        let (position, range) = network.ranges.iter().enumerate().find(|(_, range)| range.capacity() == 0)?;
        let (path, exclude) = match position.checked_sub(usize::from(!self.range.is_empty())) {
            None => ("ipam".to_owned(), &self.exclude),
            Some(n) => (format!("ipam.ipRanges[{n}]"), &self.ip_ranges.get(n)?.exclude),
        };
        let (first, last) = range.bounds();
        let without = |excluded| Range::new(range.subnet(), Some(first), Some(last), excluded);
        let is_excluded = without(exclude.iter().filter_map(|text| exclusion(text).ok()).collect())?.capacity() == 0;
        let cause = match (is_excluded, exclude.is_empty()) {
            (true, _) => format!("{path}.exclude covers"),
            (false, true) => "ipam.gateway takes".to_owned(),
            (false, false) => format!("{path}.exclude and ipam.gateway cover"),
        };
        Some(Error::config(format!("{cause} all of range {range}, so it has no address to issue")))
    }

    /// Values that are ignored as upstream ignores them, though their author can hardly have meant that.
    pub fn warnings(&self, network: &Network) -> Vec<Finding> {
        let mut ranges = network.ranges.iter();
        let top = if self.range.is_empty() { None } else { ranges.next() };
        let mut findings = ignored("ipam", top, [self.range_start.clone(), self.range_end.clone()], &self.exclude);
        for (n, (keys, range)) in self.ip_ranges.iter().zip(ranges).enumerate() {
            let bounds =
                [keys.range_start, keys.range_end].map(|bound| bound.map(|a| a.to_string()).unwrap_or_default());
            findings.extend(ignored(&format!("ipam.ipRanges[{n}]"), Some(range), bounds, &keys.exclude));
        }
        if self.range.is_empty() && !self.exclude.is_empty() {
            findings.push(Finding::warning("ipam.exclude applies to ipam.range alone; move it into ipam.ipRanges"));
        }
        if self.node_selector.is_some() {
            findings.push(Finding::warning("ipam.nodeSelector is ignored; move it into an element of ipam.ipRanges"));
        }
        findings
    }
}

/// The bounds and exclusions written at `path` that have no effect on the range there.
fn ignored(path: &str, range: Option<&Range>, [start, end]: [String; 2], exclude: &[String]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let (subnet, (first, last)) = (range.map(Range::subnet), range.map(Range::bounds).unzip());
    for (key, text, effective) in [("range_start", start, first), ("range_end", end, last)] {
        let given = lenient::addr(&text).ok();
        let edge = subnet.is_some_and(|net| given == Some(net.network()) || given == Some(net.broadcast()));
        if text.is_empty() || edge || (given.is_some() && given == effective) {
            continue;
        }
        let fault = match (given, subnet) {
            (None, _) => "is not an address".to_owned(),
            (Some(given), Some(subnet)) if !subnet.contains(&given) => format!("is outside the range {subnet}"),
            _ => format!("does not bound {path}.range"),
        };
        findings.push(Finding::warning(format!("{path}.{key} {} {fault} and is ignored", quote(text))));
    }
    for (net, subnet) in exclude.iter().filter_map(|text| exclusion(text).ok().zip(subnet)) {
        if !subnet.contains(&net) && !net.contains(&subnet) {
            findings
                .push(Finding::warning(format!("{path}.exclude {net} is outside the range {subnet} and is ignored")));
        }
    }
    findings
}

fn exclusion(text: &str) -> Result<IpNet> {
    ip::parse_addr(text).map(IpNet::from).or_else(|_| ip::parse_cidr(text))
}

fn needs_reservations(what: &str) -> Error {
    Error::config(format!("ipam.{what} needs reservations; remove \"enable_overlapping_ranges\": false"))
}

fn range(path: &str, keys: &keys::RangeKeys, gateways: &[IpNet]) -> Result<Range> {
    let here = |error: Error| error.within(format_args!("{path}.range"));
    let (subnet, start, end) = match keys.range.split_once('-') {
        None => (lenient::cidr(&keys.range).map_err(here)?, keys.range_start, keys.range_end),
        Some((first, last)) => {
            let (first, last) = (lenient::addr(first).map_err(here)?, lenient::cidr(last).map_err(here)?);
            if !last.contains(&first) {
                return Err(here(Error::config(format!("the range starts at {first}, outside {}", last.trunc()))));
            }
            (last, Some(first), Some(last.addr()))
        }
    };
    if subnet.network().to_canonical() != subnet.network() {
        return Err(here(Error::config(format!("{subnet} is an IPv4 range in IPv6 form; write it as IPv4"))));
    }
    let mut excluded = gateways.to_vec();
    for (n, text) in keys.exclude.iter().enumerate() {
        excluded.push(exclusion(text).map_err(|error| error.within(format_args!("{path}.exclude[{n}]")))?);
    }
    let range = Range::new(subnet, start, end, excluded).map(|range| range.on_nodes(keys.node_selector.clone()));
    range.ok_or_else(|| {
        here(Error::config(format!("{subnet} has no address between its first and its last; use a shorter prefix")))
    })
}
