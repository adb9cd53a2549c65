//! The networks that the pods use.

use std::net::{IpAddr, Ipv4Addr};

use braid_testkit::NODES;
use ipnet::IpNet;
use serde_json::{Value, json};

pub(crate) const DEFINITIONS: &str = "/apis/k8s.cni.cncf.io/v1/namespaces/default/network-attachment-definitions";

/// The bridge of [`Network::Bridged`], which pods share and which outlasts them.
pub(crate) const BRIDGE: &str = "soak0";

/// One NetworkAttachmentDefinition. In a pod, its interface has the same name. All but `Bridged` are macvlans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Network {
    /// Whereabouts with the default storage.
    Auto,
    /// Whereabouts with `pool` storage.
    Pool,
    /// Whereabouts with `per-address` storage, in both families.
    PerAddress,
    Dhcp,
    /// A chain that makes links and rules on the node, and Whereabouts with no reservations.
    Bridged,
    /// `nodeAccess` in both families. The Service is on this network.
    NodeAccess,
    /// The default route, with `keepClusterRoutes`.
    DefaultRoute,
    StableMac,
    /// `detect_conflicts`, in a range of which the foreign host has a part.
    Probed,
    /// A range for each node, by `nodeSelector`.
    ByNode,
    /// Its definition changes while pods use it.
    Edited,
    Slaac,
    /// DHCPv6, and DHCP with `detectConflicts` in a range of which the foreign host has a part.
    Dhcpv6,
    /// For a StatefulSet's replicas, as is the next.
    Sticky,
    ByOrdinal,
    /// For pods that name an IPAMClaim.
    Claimed,
}

impl Network {
    /// Those that any pod may ask for.
    pub const GENERAL: [Self; 13] = [
        Self::Auto,
        Self::Pool,
        Self::PerAddress,
        Self::Dhcp,
        Self::Bridged,
        Self::NodeAccess,
        Self::DefaultRoute,
        Self::StableMac,
        Self::Probed,
        Self::ByNode,
        Self::Edited,
        Self::Slaac,
        Self::Dhcpv6,
    ];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::GENERAL.into_iter().chain([Self::Sticky, Self::ByOrdinal, Self::Claimed])
    }

    pub(crate) fn is_in_last_release(self) -> bool {
        matches!(self, Self::Auto | Self::Pool | Self::PerAddress | Self::Dhcp | Self::Bridged | Self::Sticky)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Pool => "pool",
            Self::PerAddress => "per-address",
            Self::Dhcp => "dhcp",
            Self::Bridged => "bridged",
            Self::NodeAccess => "node-access",
            Self::DefaultRoute => "default-route",
            Self::StableMac => "stable-mac",
            Self::Probed => "probed",
            Self::ByNode => "by-node",
            Self::Edited => "edited",
            Self::Slaac => "slaac",
            Self::Dhcpv6 => "dhcpv6",
            Self::Sticky => "sticky",
            Self::ByOrdinal => "by-ordinal",
            Self::Claimed => "claimed",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::all().find(|network| network.name() == name)
    }

    /// An interface on that node has one address from each.
    pub(crate) fn subnets(self, node: &str) -> Vec<IpNet> {
        let subnets: &[&str] = match self {
            Self::Dhcp => &["10.50.0.0/16"],
            Self::Pool => &["10.51.0.0/24"],
            Self::PerAddress => &["10.52.0.0/24", "fd00:52::/64"],
            Self::Bridged => &["10.53.0.0/24"],
            Self::Auto => &["10.54.0.0/24"],
            Self::NodeAccess => &["10.55.0.0/24", "fd00:55::/64"],
            Self::DefaultRoute => &["10.56.0.0/24"],
            Self::StableMac => &["10.57.0.0/24"],
            Self::Probed => &["10.58.0.0/24"],
            Self::ByNode if node == NODES[0] => &["10.59.1.0/24"],
            Self::ByNode => &["10.59.2.0/24"],
            Self::Sticky => &["10.60.0.0/24"],
            Self::ByOrdinal => &["10.61.0.0/24"],
            Self::Dhcpv6 => &["10.62.0.0/16", "fd00:62::/64"],
            Self::Slaac => &["fd00:63::/64"],
            Self::Edited => &["10.64.0.0/22"],
            Self::Claimed => &["10.65.0.0/24"],
        };
        subnets.iter().map(|subnet| subnet.parse().expect("a subnet")).collect()
    }

    /// The nodes' link that its macvlans are children of.
    pub(crate) fn parent(self) -> Option<&'static str> {
        match self {
            Self::Bridged => None,
            Self::Slaac => Some("eth2"),
            Self::Dhcpv6 => Some("eth3"),
            _ => Some("eth1"),
        }
    }

    fn ipam(self) -> Value {
        let ranges = |node| self.subnets(node).into_iter().map(|subnet| json!({"range": subnet.to_string()}));
        let whereabouts = |mut keys: Value| {
            (keys["type"], keys["ipRanges"]) = ("whereabouts".into(), ranges(NODES[0]).collect());
            keys
        };
        match self {
            Self::Auto | Self::NodeAccess | Self::StableMac | Self::Claimed => whereabouts(json!({})),
            Self::Pool => whereabouts(json!({"storage": "pool"})),
            Self::PerAddress => whereabouts(json!({"storage": "per-address"})),
            Self::Bridged => whereabouts(json!({"enable_overlapping_ranges": false})),
            Self::DefaultRoute => whereabouts(json!({"gateway": "10.56.0.254", "routes": [{"dst": "0.0.0.0/0"}]})),
            Self::Probed => whereabouts(json!({"detect_conflicts": true})),
            Self::Sticky => whereabouts(json!({"sticky": true})),
            Self::ByOrdinal => whereabouts(json!({"by_ordinal": true})),
            Self::ByNode => {
                let range = |node| {
                    let subnet = self.subnets(node)[0].to_string();
                    json!({"range": subnet, "nodeSelector": {"kubernetes.io/hostname": node}})
                };
                json!({"type": "whereabouts", "ipRanges": NODES.map(range)})
            }
            Self::Edited => EditedRange::default().ipam(),
            Self::Dhcp => json!({"type": "dhcp"}),
            Self::Slaac => json!({"type": "dhcp", "families": ["ipv6"]}),
            Self::Dhcpv6 => json!({"type": "dhcp", "families": ["ipv4", "ipv6"], "detectConflicts": true}),
        }
    }

    /// Its NetworkAttachmentDefinition, before any edit.
    pub(crate) fn definition(self) -> Value {
        self.definition_with(&self.ipam())
    }

    pub(crate) fn definition_with(self, ipam: &Value) -> Value {
        let macvlan = json!({"type": "macvlan", "master": self.parent(), "ipam": ipam});
        let mut config = json!({"cniVersion": "1.0.0", "name": self.name(), "plugins": [macvlan]});
        match self {
            Self::Bridged => {
                config["plugins"] = json!([
                    {"type": "bridge", "bridge": BRIDGE, "ipMasq": true, "ipam": ipam},
                    {"type": "portmap", "capabilities": {"portMappings": true}},
                    {"type": "bandwidth", "capabilities": {"bandwidth": true}},
                ]);
            }
            Self::NodeAccess => config["plugins"][0]["nodeAccess"] = true.into(),
            Self::DefaultRoute => config["keepClusterRoutes"] = true.into(),
            Self::StableMac => config["stableMac"] = true.into(),
            Self::Claimed => {
                config["allowPersistentIPs"] = true.into();
                config["plugins"][0]["capabilities"] = json!({"mac": true});
            }
            _ => {}
        }
        json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": self.name()}, "spec": {"config": config.to_string()}})
    }

    /// Its item in the annotation of the pod with this number.
    pub(crate) fn selection(self, serial: u64) -> Value {
        let mut item = json!({"name": self.name(), "interface": self.name()});
        if self == Self::Bridged {
            let rate = 10_000_000;
            item["portMappings"] =
                json!([{"hostPort": 1024 + serial % 28_000, "containerPort": 80, "protocol": "tcp"}]);
            item["bandwidth"] =
                json!({"ingressRate": rate, "ingressBurst": rate, "egressRate": rate, "egressBurst": rate});
        }
        item
    }

    /// One or more of the general networks, and a little over two on average.
    pub(crate) fn draw(random: &mut fastrand::Rng) -> Vec<Self> {
        let odds = |network| match network {
            Self::Auto | Self::Dhcp | Self::Edited => 4,
            // Firewall rules are slow to write, so few pods get them.
            Self::Bridged => 16,
            _ => 7,
        };
        loop {
            let mut drawn: Vec<_> = Self::GENERAL.into_iter().filter(|each| random.u8(..odds(*each)) == 0).collect();
            if !drawn.is_empty() {
                random.shuffle(&mut drawn);
                return drawn;
            }
        }
    }
}

/// How often each key of [`Network::Edited`] has been changed, which decides its value.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EditedRange {
    pub(crate) resizes: u32,
    pub(crate) moves: u32,
    pub(crate) exclusions: u32,
    pub(crate) renames: u32,
}

impl EditedRange {
    /// A /24, a /23, a /22, and then the /24 again.
    fn subnet(self) -> IpNet {
        IpNet::new_assert(Self::address(0), [24, 23, 22][self.resizes as usize % 3])
    }

    /// The steps are small, so that the old pods' addresses are often in the new range.
    fn start(self) -> u8 {
        [1, 5, 9, 13][self.moves as usize % 4]
    }

    /// The next pods would otherwise get these.
    fn excluded(self) -> impl Iterator<Item = IpAddr> {
        (0..[0, 2, 4][self.exclusions as usize % 3]).map(move |step| Self::address(self.start() + 2 * step))
    }

    fn address(last: u8) -> IpAddr {
        Ipv4Addr::new(10, 64, 0, last).into()
    }

    pub(crate) fn issues(self, address: IpAddr) -> bool {
        self.subnet().contains(&address)
            && address >= Self::address(self.start())
            && self.excluded().all(|excluded| excluded != address)
    }

    pub(crate) fn ipam(self) -> Value {
        let exclude: Value = self.excluded().map(|address| format!("{address}/32")).collect();
        let mut ipam = json!({"type": "whereabouts", "range": self.subnet().to_string(),
            "range_start": Self::address(self.start()).to_string(), "exclude": exclude});
        if self.renames > 0 {
            ipam["network_name"] = format!("name{}", self.renames).into();
        }
        ipam
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edited_range_issues_what_its_keys_say() {
        let range = EditedRange { resizes: 1, moves: 1, exclusions: 1, renames: 2 };
        let ipam = json!({"type": "whereabouts", "range": "10.64.0.0/23", "range_start": "10.64.0.5",
            "exclude": ["10.64.0.5/32", "10.64.0.7/32"], "network_name": "name2"});
        assert_eq!(range.ipam(), ipam);
        let issues = |address: &str| range.issues(address.parse().unwrap());
        assert_eq!(["10.64.0.6", "10.64.0.8", "10.64.1.9"].map(issues), [true; 3]);
        assert_eq!(["10.64.0.4", "10.64.0.5", "10.64.0.7", "10.64.2.9"].map(issues), [false; 4]);
    }
}
