//! The pods' networks. All are macvlans on the lab's secondary network, where the fabric has an address in each.

use std::net::IpAddr;

use braid_testkit::Cluster;
use ipnet::IpNet;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// Names no storage, so it is `pool` to the last release and `auto` to this build.
    Auto,
    Pool,
    PerAddress,
    Sticky,
    Sliced,
    Dhcp,
}

impl Network {
    const ALL: [Self; 6] = [Self::Auto, Self::Pool, Self::PerAddress, Self::Sticky, Self::Sliced, Self::Dhcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Pool => "pool",
            Self::PerAddress => "per-address",
            Self::Sticky => "sticky",
            Self::Sliced => "sliced",
            Self::Dhcp => "dhcp",
        }
    }

    /// The fabric's address in each of the network's subnets. An interface has one address from each.
    pub fn subnets(self) -> Vec<IpNet> {
        let subnets: &[&str] = match self {
            Self::Auto => &["10.60.0.254/24"],
            Self::Pool => &["10.61.0.254/24"],
            Self::PerAddress => &["10.62.0.254/24", "fd00:62::ffff/64"],
            Self::Sticky => &["10.63.0.254/24"],
            Self::Sliced => &["10.64.0.254/24"],
            Self::Dhcp => &["10.65.0.254/24"],
        };
        subnets.iter().map(|subnet| subnet.parse().unwrap()).collect()
    }

    /// `None` for an address of the primary network.
    pub fn of(address: IpAddr) -> Option<Self> {
        Self::ALL.into_iter().find(|network| network.subnets().iter().any(|subnet| subnet.contains(&address)))
    }

    fn ipam(self) -> Value {
        let ranges: Vec<_> = self.subnets().iter().map(|subnet| json!({"range": subnet.trunc().to_string()})).collect();
        match self {
            Self::Auto => json!({"type": "whereabouts", "ipRanges": ranges}),
            Self::Pool => json!({"type": "whereabouts", "ipRanges": ranges, "storage": "pool"}),
            Self::PerAddress => json!({"type": "whereabouts", "ipRanges": ranges, "storage": "per-address"}),
            Self::Sticky => json!({"type": "whereabouts", "ipRanges": ranges, "sticky": true}),
            Self::Sliced => json!({"type": "whereabouts", "range": ranges[0]["range"], "node_slice_size": "/27"}),
            Self::Dhcp => json!({"type": "dhcp", "suppress": ["gateway"]}),
        }
    }
}

pub fn create(cluster: &Cluster) {
    // A pod has several interfaces on one segment. Each must speak only for its own address, and take its own traffic.
    let sysctl = json!({"net.ipv4.conf.all.arp_ignore": "1", "net.ipv4.conf.all.arp_announce": "2",
        "net.ipv4.conf.all.rp_filter": "0", "net.ipv4.conf.IFNAME.rp_filter": "0"});
    for network in Network::ALL {
        let plugins = json!([{"type": "macvlan", "master": "eth1", "ipam": network.ipam()},
            {"type": "tuning", "sysctl": sysctl}]);
        cluster.create_network("default", network.name(), &json!({"cniVersion": "1.0.0", "plugins": plugins}));
        for subnet in network.subnets() {
            cluster.on_fabric(&format!("ip address add {subnet} dev br-secondary"));
        }
    }
}
