//! What must be gone once no pod is left.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use braid_testkit::{Cluster, NODES, text};
use ipnet::IpNet;

use crate::api::name;
use crate::networks::BRIDGE;
use crate::pod::PODS;
use crate::segments::foreign_addresses_of_whereabouts;
use crate::{Network, Soak, kernel, lock};

const POOLS: &str = "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-system/ippools";
pub(crate) const RESERVATIONS: &str =
    "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-system/overlappingrangeipreservations";

/// Where a runtime, Multus and the plugins keep anything about a pod.
const FOLDERS: [&str; 7] =
    ["var/lib/cni", "run/cni", "run/cni-ipam", "run/multus", "run/netns", "etc/cni/net.d", "opt/cni/bin"];

/// Not any one pod's: host-local's lock, cache and cursor, and the locks on what pods share, which stay if their holder is killed.
const SHARED_FILES: [&str; 7] = [
    "/run/cni-ipam/primary/lock",
    "/run/cni-ipam/primary/.braid-owners",
    "/run/cni-ipam/primary/last_reserved_ip.0",
    "/run/cni/braid/bridge-cni0.lock",
    "/run/cni/braid/bridge-soak0.lock",
    "/run/cni/braid/iptables.lock",
    "/run/cni/braid/ip6tables.lock",
];
/// containerd leaves a file here if a plugin is killed in the DEL that follows a failed ADD.
const CONTAINERDS_RESULTS: &str = "/var/lib/cni/results/";
const SHARED_LINKS: [&str; 2] = ["cni0", BRIDGE];

/// The links, firewall rules and files of both nodes, apart from those that pods share.
pub(crate) fn inventory(cluster: &Cluster) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for node in NODES {
        let root = kernel::root(cluster, node).expect("the node is up");
        let links = kernel::entries(&root.join("sys/class/net"));
        let links = links.filter_map(|link| Some(link.file_name()?.to_str()?.to_owned()));
        found
            .extend(links.filter(|link| !SHARED_LINKS.contains(&&**link)).map(|link| format!("link {link} on {node}")));

        let rules = cluster.on_node(node, "iptables-save; ip6tables-save; nft --stateless list ruleset");
        found.extend(
            rules.lines().filter(|rule| is_for_a_pod(rule)).map(|rule| format!("rule `{}` on {node}", rule.trim())),
        );

        let mut files = Vec::new();
        FOLDERS.iter().for_each(|folder| list_files(&root, &root.join(folder), &mut files));
        found.extend(
            files
                .iter()
                .filter(|file| !SHARED_FILES.contains(&&***file) && !file.starts_with(CONTAINERDS_RESULTS))
                .map(|file| format!("file {file} on {node}")),
        );
    }
    found
}

/// A pod's chain has a hash in its name, and its rules are in that chain or name it, its sandbox or its address.
fn is_for_a_pod(rule: &str) -> bool {
    rule.split(|c: char| !c.is_ascii_hexdigit()).any(|digits| digits.len() >= 16) || rule.contains(" 10.53.")
}

fn list_files(root: &Path, dir: &Path, files: &mut Vec<String>) {
    for path in kernel::entries(dir) {
        if path.is_dir() {
            list_files(root, &path, files);
        } else {
            files.push(format!("/{}", path.strip_prefix(root).expect("a path on the node").display()));
        }
    }
}

/// Whereabouts sets the foreign host's addresses aside for a quarter of an hour.
fn is_foreign(address: Option<IpAddr>) -> bool {
    foreign_addresses_of_whereabouts().any(|foreign| Some(foreign) == address)
}

impl Soak {
    /// After an upgrade: what the installers have put on the nodes is no pod's.
    pub(crate) fn accept_installed_files(&self) {
        let is_installed = |thing: &String| thing.starts_with("file /opt/") || thing.starts_with("file /etc/");
        lock(&self.inventory).extend(inventory(&self.cluster).into_iter().filter(is_installed));
    }

    /// The entries of `Network::Bridged` name no node, so no agent knows that one which has come back was its own.
    pub(crate) fn note_restored_entries(&self) {
        let (running, subnet) = (self.checker.running(), Network::Bridged.subnets("")[0]);
        let is_in_use = |address: &IpAddr, entry: &str| {
            let users = running.iter().filter(|sandbox| sandbox.addresses(Network::Bridged.name()).contains(address));
            users.flat_map(|sandbox| &sandbox.pod).any(|(tag, _)| entry.contains(&format!("/{}\"", tag.name)))
        };
        for (address, entry) in self.pool_entries() {
            if address.is_some_and(|address| subnet.contains(&address) && !is_in_use(&address, &entry)) {
                lock(&self.restored_entries).insert(entry);
            }
        }
    }

    /// Whether a leftover is a record of a parked address of `Network::Sticky`, or an entry that a restore brought back.
    pub(crate) fn is_left_to_reconciler(&self, leftover: &str) -> bool {
        leftover.starts_with("reservation 10.60.0.")
            || leftover.contains(" in pool 10.60.0.0-24 ")
            || lock(&self.restored_entries).contains(leftover)
    }

    /// Each entry's address and its description.
    fn pool_entries(&self) -> Vec<(Option<IpAddr>, String)> {
        let mut found = Vec::new();
        for pool in self.list(POOLS) {
            let range: IpNet = text(&pool["spec"]["range"]).parse().expect("a pool's range");
            let address = |offset: &str| range.hosts().nth(offset.parse::<usize>().ok()?.checked_sub(1)?);
            let entries = pool["spec"]["allocations"].as_object().into_iter().flatten();
            let entries = entries.filter(|(offset, _)| !is_foreign(address(offset)));
            let describe = |offset, holder| format!("entry {offset} in pool {} of {holder}", name(&pool));
            found.extend(entries.map(|(offset, holder)| (address(offset), describe(offset, holder))));
        }
        found
    }

    pub(crate) fn count_addresses_set_aside(&self) {
        let set_aside = self.list(RESERVATIONS).iter().filter(|each| is_foreign(name(each).parse().ok())).count();
        self.count("features.set-aside-at-end", set_aside);
    }

    /// Describes each pod, address, endpoint, lease, link, rule and file that was not there before the first pod.
    pub fn leftovers(&self) -> Vec<String> {
        let mut left: Vec<_> = self.list(PODS).iter().map(|pod| format!("pod {}", name(pod))).collect();
        for reservation in self.list(RESERVATIONS).iter().filter(|each| !is_foreign(name(each).parse().ok())) {
            left.push(format!("reservation {} of {}", name(reservation), reservation["spec"]));
        }
        left.extend(self.pool_entries().into_iter().map(|(_, entry)| entry));
        left.extend(self.endpoints().iter().map(|(pod, address)| format!("endpoint {address} of pod {pod}")));
        let (leaked, _) = self.checker.server().leases.unreleased();
        left.extend(leaked.iter().map(|address| format!("lease {address} on the DHCP server")));
        left.extend(inventory(&self.cluster).difference(&lock(&self.inventory)).cloned());
        left
    }
}
