//! Networks whose ranges get in each other's way.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use braid_cni::runtime::PluginConfig;
use braid_cni::{Finding, json};
use braid_netconf::whereabouts::Range;
use braid_netconf::whereabouts::Storage;
use serde_json::Value;

use super::{Definition, Location};

/// Addresses that one network gives out.
struct NetworkRange<'a> {
    location: &'a Location,
    definition: &'a Definition,
    segment: Option<Segment>,
    ipam: Ipam,
}

/// The node's link and the VLAN that a network's interfaces are on.
#[derive(PartialEq)]
struct Segment {
    link: String,
    vlan: String,
}

enum Ipam {
    Whereabouts {
        range: Range,
        network_name: String,
        storage: Storage,
    },
    /// host-local or static, which tell nobody what they give out.
    Local(RangeInclusive<IpAddr>),
}

/// Each collision of one of `networks` with an earlier one, or with one of `others`.
pub(super) fn find<'a>(
    networks: &'a [(Location, Definition)],
    others: &'a [(Location, Definition)],
) -> Vec<(&'a Location, Finding)> {
    let mut earlier: Vec<_> = others.iter().flat_map(|(location, other)| ranges_of(location, other)).collect();
    let mut findings = Vec::new();
    for (location, definition) in networks {
        let own = ranges_of(location, definition);
        for ours in &own {
            // The first collision is enough to act on, and a hundred copies of a network would have thousands.
            findings.extend(earlier.iter().find_map(|other| ours.collision(other)).map(|found| (ours.location, found)));
        }
        earlier.extend(own);
    }
    findings
}

/// The first and the last address of each of a network's ranges. Networks collide only where these overlap.
pub(crate) fn bounds(definition: &Definition) -> Vec<(IpAddr, IpAddr)> {
    ranges_of(&Location::default(), definition).iter().map(|range| range.ipam.bounds()).collect()
}

fn ranges_of<'a>(location: &'a Location, definition: &'a Definition) -> Vec<NetworkRange<'a>> {
    let mut all = Vec::new();
    for plugin in definition.plugins() {
        let config = Value::from(plugin.config.clone());
        let shared = braid_netconf::whereabouts::Network::all_in(&config, &definition.name, None).into_iter().flatten();
        let shared =
            shared.flat_map(|braid_netconf::whereabouts::Network { ranges, network_name, storage, .. }| {
                ranges.into_iter().map(move |range| Ipam::Whereabouts {
                    range,
                    network_name: network_name.clone(),
                    storage,
                })
            });
        let ipams = shared.chain(braid_netconf::issued_addresses(&config).into_iter().map(Ipam::Local));
        all.extend(ipams.map(|ipam| NetworkRange { location, definition, segment: segment(plugin), ipam }));
    }
    all
}

fn segment(plugin: &PluginConfig) -> Option<Segment> {
    let text =
        |key| json::get(&plugin.config, key).map(|value| value.as_str().map_or(value.to_string(), str::to_owned));
    let (link, vlan) = match plugin.kind.as_str() {
        "macvlan" | "ipvlan" => (text("master").unwrap_or_default(), text("vlanId").filter(|id| id != "0")),
        "vlan" => (text("master")?, text("vlanId")),
        "bridge" => (text("bridge").unwrap_or_else(|| "cni0".to_owned()), text("vlan").filter(|id| id != "0")),
        _ => return None,
    };
    // By convention, eth1.100 is VLAN 100 of eth1.
    let tagged = link.rsplit_once('.').filter(|(_, id)| vlan.is_none() && id.parse::<u16>().is_ok());
    let (link, vlan) = tagged.unwrap_or((&link, vlan.as_deref().unwrap_or_default()));
    Some(Segment { link: link.to_owned(), vlan: vlan.to_owned() })
}

impl NetworkRange<'_> {
    fn collision(&self, other: &Self) -> Option<Finding> {
        let (ours, theirs) = (self.definition, other.definition);
        // Files may hold two versions of one object.
        if !ours.namespace.is_empty() && ours.qualified_name() == theirs.qualified_name() {
            return None;
        }
        let shared = self.ipam.first_shared_with(&other.ipam)?;
        let consequence = self.consequence(other)?;
        let name = other.location.object.as_ref().or(other.location.file.as_ref())?;
        let (ours, theirs) = (self.ipam.describe(), other.ipam.describe());
        Some(Finding::warning(format!("{ours} overlaps {theirs} of {name} from {shared}, {consequence}")))
    }

    /// What comes of an overlap, if it is not a way to share addresses or to keep them apart on purpose.
    fn consequence(&self, other: &Self) -> Option<&'static str> {
        // One link's name on two sets of nodes, such as two racks, need not be one link.
        let same_segment =
            self.segment.is_some() && self.segment == other.segment && self.ipam.shares_nodes_with(&other.ipam);
        let (
            Ipam::Whereabouts { range, network_name, storage },
            Ipam::Whereabouts { range: their_range, network_name: their_name, storage: their_storage },
        ) = (&self.ipam, &other.ipam)
        else {
            let name = |range: &'_ Self| range.definition.network.as_ref().map(|network| network.name.clone());
            // host-local keeps one set of files for networks of one name.
            let one_store =
                [self, other].iter().all(|each| each.definition.uses_ipam("host-local")) && name(self) == name(other);
            return (same_segment && !one_store)
                .then_some("so two pods on one link can get the same address; separate them");
        };
        let is_by_ordinal = |each: &&Self| each.definition.whereabouts.iter().any(|network| network.by_ordinal);
        if network_name == their_name && [self, other].iter().any(is_by_ordinal) {
            return Some("so another pod can take the address that by_ordinal gives a replica; separate them");
        }
        if network_name != their_name {
            return same_segment.then_some(
                "so two pods on one link can get the same address; separate them, or give both one network_name",
            );
        }
        let (storages, same_pool) = ([*storage, *their_storage], range.subnet() == their_range.subnet());
        if storages.contains(&Storage::PoolOnly) && (!same_pool || storages.contains(&Storage::PerAddress)) {
            let apart = self.segment.is_some() && other.segment.is_some() && !same_segment;
            return (!apart).then_some(
                "so two pods can get the same address; separate them, or turn enable_overlapping_ranges on",
            );
        }
        let on_other_vlans = self.segment.as_ref().zip(other.segment.as_ref()).is_some_and(|(a, b)| a.vlan != b.vlan);
        (!same_pool || on_other_vlans)
            .then_some("so each uses up the other's addresses; separate them, or set network_name if the links differ")
    }
}

impl Ipam {
    fn describe(&self) -> String {
        match self {
            Self::Whereabouts { range, .. } => format!("range {range}"),
            Self::Local(run) if run.start() == run.end() => format!("address {}", run.start()),
            Self::Local(run) => format!("range {}-{}", run.start(), run.end()),
        }
    }

    /// False if their selectors want different values of one label.
    fn shares_nodes_with(&self, other: &Self) -> bool {
        let (Self::Whereabouts { range: ours, .. }, Self::Whereabouts { range: theirs, .. }) = (self, other) else {
            return true;
        };
        ours.node_selector()
            .iter()
            .all(|(key, value)| theirs.node_selector().get(key).is_none_or(|other| other == value))
    }

    fn bounds(&self) -> (IpAddr, IpAddr) {
        match self {
            Self::Whereabouts { range, .. } => range.bounds(),
            Self::Local(run) => run.clone().into_inner(),
        }
    }

    fn lowest_from(&self, from: IpAddr) -> Option<IpAddr> {
        match self {
            Self::Whereabouts { range, .. } => range.lowest_from(from),
            Self::Local(run) => (from <= *run.end()).then(|| from.max(*run.start())),
        }
    }

    /// Each side in turn skips to its next address, so the steps are as many as the exclusions.
    fn first_shared_with(&self, other: &Self) -> Option<IpAddr> {
        let ((our_first, our_last), (their_first, their_last)) = (self.bounds(), other.bounds());
        let mut from = Some(our_first.max(their_first)).filter(|from| *from <= our_last.min(their_last))?;
        loop {
            let ours = self.lowest_from(from)?;
            from = other.lowest_from(ours)?;
            if from == ours {
                return Some(ours);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn on(master: &str, mut ipam: Value) -> Value {
        ipam.as_object_mut().unwrap().entry("type").or_insert("whereabouts".into());
        json!({"type": "macvlan", "master": master, "ipam": ipam})
    }

    #[test]
    fn only_overlaps_that_do_harm_are_findings() {
        let (twice, compete) = (Some("can get the same address"), Some("uses up the other's"));
        let in_rack =
            |rack| json!([{"range": "10.0.0.0/24", "exclude": ["10.0.0.192/26"], "nodeSelector": {"rack": rack}}]);
        let first = on("eth1", json!({"ipRanges": in_rack("a")}));
        for (second, expected) in [
            (first.clone(), None),
            (on("eth1", json!({"range": "10.0.1.0/24"})), None),
            (on("eth1", json!({"range": "fd00::/64"})), None),
            (on("eth1", json!({"range": "10.0.0.0/24", "by_ordinal": true})), Some("by_ordinal gives a replica")),
            (on("eth1", json!({"ipRanges": in_rack("a"), "network_name": "blue"})), twice),
            (on("eth1", json!({"ipRanges": in_rack("b"), "network_name": "blue"})), None),
            (on("eth1", json!({"range": "10.0.0.192/26"})), None),
            (on("eth1", json!({"range": "10.0.0.128/25"})), compete),
            (on("eth1.7", json!({"range": "10.0.0.0/24"})), compete),
            (on("eth1", json!({"range": "10.0.0.0/25", "enable_overlapping_ranges": false})), twice),
            (on("eth1", json!({"range": "10.0.0.0/24", "enable_overlapping_ranges": false})), None),
            (on("eth1", json!({"range": "10.0.0.0/24", "network_name": "blue"})), twice),
            (on("eth2", json!({"range": "10.0.0.0/24", "network_name": "blue"})), None),
            (on("eth1", json!({"type": "host-local", "subnet": "10.0.0.0/24"})), twice),
            (on("eth1", json!({"type": "host-local", "subnet": "10.0.0.0/24", "rangeStart": "10.0.0.192"})), None),
            (on("eth1", json!({"type": "static", "addresses": [{"address": "10.0.0.9/24"}]})), twice),
            (on("eth2", json!({"type": "static", "addresses": [{"address": "10.0.0.9/24"}]})), None),
        ] {
            let networks = [("a", &first), ("b", &second)].map(|(name, config)| {
                let location = Location { object: Some(name.into()), ..Location::default() };
                (location, Definition::new("ns".into(), name.into(), config.to_string()))
            });
            let found: Vec<_> = find(&networks, &[]).into_iter().map(|(_, finding)| finding.message).collect();
            assert_eq!(found.len(), usize::from(expected.is_some()), "{second}: {found:?}");
            assert!(
                found.iter().zip(expected).all(|(message, consequence)| message.contains(consequence)),
                "{second}: {found:?}"
            );
        }
    }
}
