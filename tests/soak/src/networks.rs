//! The networks that the pods use.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

/// One NetworkAttachmentDefinition. In a pod, its interface has the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// macvlan and Whereabouts with the default storage.
    Auto,
    /// macvlan and Whereabouts with `pool` storage.
    Pool,
    /// macvlan and Whereabouts with `per-address` storage, in both families.
    PerAddress,
    /// macvlan and DHCP.
    Dhcp,
    /// A chain that makes links and rules on the node, and Whereabouts with no reservations.
    Bridged,
}

/// The bridge of [`Network::Bridged`], which pods share and which outlasts them.
pub(crate) const BRIDGE: &str = "soak0";

impl Network {
    pub const ALL: [Self; 5] = [Self::Auto, Self::Pool, Self::PerAddress, Self::Dhcp, Self::Bridged];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Pool => "pool",
            Self::PerAddress => "per-address",
            Self::Dhcp => "dhcp",
            Self::Bridged => "bridged",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|network| network.name() == name)
    }

    /// An interface has one address from each.
    pub(crate) fn subnets(self) -> Vec<IpNet> {
        let subnets: &[&str] = match self {
            Self::Auto => &["10.54.0.0/24"],
            Self::Pool => &["10.51.0.0/24"],
            Self::PerAddress => &["10.52.0.0/24", "fd00:52::/64"],
            Self::Dhcp => &["10.50.0.0/16"],
            Self::Bridged => &["10.53.0.0/24"],
        };
        subnets.iter().map(|subnet| subnet.parse().expect("a subnet")).collect()
    }

    pub(crate) fn contains(self, address: IpAddr) -> bool {
        self.subnets().iter().any(|subnet| subnet.contains(&address))
    }

    /// The configurations of its plugins, in order.
    pub fn plugins(self) -> Vec<Value> {
        let ranges: Vec<_> = self.subnets().iter().map(|subnet| json!({"range": subnet.to_string()})).collect();
        let whereabouts = |key: &str, value: Value| json!({"type": "whereabouts", "ipRanges": ranges, key: value});
        let macvlan = |ipam: Value| vec![json!({"type": "macvlan", "master": "eth1", "ipam": ipam})];
        match self {
            Self::Auto => macvlan(json!({"type": "whereabouts", "ipRanges": ranges})),
            Self::Pool => macvlan(whereabouts("storage", "pool".into())),
            Self::PerAddress => macvlan(whereabouts("storage", "per-address".into())),
            Self::Dhcp => macvlan(json!({"type": "dhcp"})),
            Self::Bridged => vec![
                json!({"type": "bridge", "bridge": BRIDGE, "ipMasq": true,
                    "ipam": whereabouts("enable_overlapping_ranges", false.into())}),
                json!({"type": "portmap", "capabilities": {"portMappings": true}}),
                json!({"type": "bandwidth", "capabilities": {"bandwidth": true}}),
            ],
        }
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

    /// One or more networks. Firewall rules are slow to write, so few pods get them.
    pub(crate) fn draw(random: &mut fastrand::Rng) -> Vec<Self> {
        loop {
            let odds = |network| if network == Self::Bridged { 10 } else { 2 };
            let mut drawn: Vec<_> = Self::ALL.into_iter().filter(|each| random.u8(..odds(*each)) == 0).collect();
            if !drawn.is_empty() {
                random.shuffle(&mut drawn);
                return drawn;
            }
        }
    }
}
