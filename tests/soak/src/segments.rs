//! The links that the macvlans are on, and the foreign host that is there too.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};

use braid_testkit::{Cluster, NODES};

/// Each node's parent links, with their bridges on the fabric. A router advertises either SLAAC or DHCPv6 on a link, and
/// every interface there hears it, so each of the two has a link of its own.
const PARENTS: [(&str, &str); 3] = [("eth1", "br-secondary"), ("eth2", "br-slaac"), ("eth3", "br-dhcpv6")];

/// The network namespace, on the fabric, of a host that has addresses which no IPAM knows of.
pub(crate) const FOREIGN_HOST: &str = "foreign-host";

/// The foreign host's part of the range of `Network::Probed`: where the first pods would go.
pub(crate) fn foreign_addresses_of_whereabouts() -> impl Iterator<Item = IpAddr> {
    [1, 3, 4, 7].into_iter().map(|last| Ipv4Addr::new(10, 58, 0, last).into())
}

/// Its part of the IPv4 range of `Network::Dhcpv6`.
fn foreign_addresses_of_dhcp() -> impl Iterator<Item = IpAddr> {
    (1..=2).flat_map(|third| (8..=255).step_by(16).map(move |last| Ipv4Addr::new(10, 62, third, last).into()))
}

/// Adds to the lab's own segment the other two, the DHCP server's addresses and the foreign host.
pub(crate) fn build(cluster: &Cluster) {
    let mut addresses = String::new();
    let on_links = foreign_addresses_of_whereabouts().map(|address| (address, "eth1"));
    for (address, link) in on_links.chain(foreign_addresses_of_dhcp().map(|address| (address, "eth3"))) {
        writeln!(addresses, "address add {address}/16 dev {link}").expect("a string takes any text");
    }
    cluster.on_fabric(&format!(
        "ip link add br-slaac address 02:00:00:00:02:01 up type bridge
         ip link add br-dhcpv6 address 02:00:00:00:03:01 up type bridge
         ip address add 10.50.0.1/16 dev br-secondary
         ip address add 10.62.0.1/16 dev br-dhcpv6
         ip address add fd00:62::1/64 dev br-dhcpv6 nodad
         ip address add fd00:63::1/64 dev br-slaac nodad
         ip netns add {FOREIGN_HOST}
         ip link add foreign-eth1 master br-secondary up type veth peer name eth1 netns {FOREIGN_HOST}
         ip link add foreign-eth3 master br-dhcpv6 up type veth peer name eth3 netns {FOREIGN_HOST}
         echo '{addresses}link set eth1 up\nlink set eth3 up' | ip -n {FOREIGN_HOST} -batch -"
    ));
    NODES.iter().for_each(|node| add_parents(cluster, node));
}

/// Makes the parent links that the node lacks. A boot makes only the first. Each new one has a new MAC address.
pub(crate) fn add_parents(cluster: &Cluster, node: &str) {
    // The fabric's end lasts until the kernel has destroyed the namespace of the node's last boot.
    let add = |(link, bridge)| {
        format!(
            "if ! ip -n lab-{node} link show {link}; then
                 ip link delete {node}-{link} || true
                 ip link add {node}-{link} master {bridge} up type veth peer name {link} netns lab-{node}
                 ip -n lab-{node} link set {link} up
             fi\n"
        )
    };
    cluster.on_fabric(&PARENTS.map(add).concat());
}

/// The kernel deletes the pods' macvlans along with them.
pub(crate) fn delete_parents(cluster: &Cluster, node: &str) {
    cluster.on_fabric(&PARENTS.map(|(link, _)| format!("ip -n lab-{node} link delete {link}\n")).concat());
}
