//! What the nodes' kernels say: which processes run, and which addresses their namespaces have. No code of Braid's helps.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use braid_testkit::{Cluster, NODES};
use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sched::{CloneFlags, setns};

use crate::Network;
use crate::pod::{self, Tag};
use crate::segments::FOREIGN_HOST;

/// A network namespace on a node, at one moment.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub node: &'static str,
    /// Where the soak can open it.
    pub namespace: PathBuf,
    /// The soak's pod that runs in it, and that pod's process.
    pub(crate) pod: Option<(Tag, PathBuf)>,
    /// By name.
    pub interfaces: BTreeMap<String, Interface>,
}

/// An interface that is up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub mac: String,
    /// In order, and without link-local ones.
    pub addresses: Vec<IpAddr>,
}

impl Sandbox {
    pub fn addresses(&self, interface: &str) -> &[IpAddr] {
        self.interfaces.get(interface).map_or(&[], |interface| &interface.addresses)
    }

    /// Whether the interface has one address from each of the network's subnets on this node.
    pub(crate) fn has_addresses_of(&self, network: Network, interface: &str) -> bool {
        let count = |subnet: &IpNet| self.addresses(interface).iter().filter(|each| subnet.contains(*each)).count();
        network.subnets(self.node).iter().all(|subnet| count(subnet) == 1)
    }

    /// How many frames have left the interface of the running pod so far.
    pub(crate) fn frames_sent(&self, interface: &str) -> Option<u64> {
        let counters = fs::read_to_string(self.pod.as_ref()?.1.join("net/dev")).ok()?;
        let line = counters.lines().find_map(|line| line.trim_start().strip_prefix(interface)?.strip_prefix(':'))?;
        line.split_whitespace().nth(9)?.parse().ok()
    }

    pub(crate) fn first_process_of_node(&self) -> Option<PathBuf> {
        Some(self.pod.as_ref()?.1.with_file_name("1"))
    }

    /// Whether the interface has the address at this moment.
    pub(crate) fn still_has(&self, interface: &str, address: IpAddr) -> bool {
        let now = on_thread(|| interfaces_in(&File::open(&self.namespace).ok()?));
        now.is_some_and(|now| now.get(interface).is_some_and(|found| found.addresses.contains(&address)))
    }

    /// Whether its pod runs at this moment.
    pub(crate) fn still_runs(&self) -> bool {
        self.pod.as_ref().is_some_and(|(tag, process)| tag_of(process).as_ref() == Some(tag))
    }
}

impl Display for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some((tag, _)) => write!(f, "pod {} (number {}) on {}", tag.name, tag.serial, self.node),
            None => {
                write!(f, "namespace {} on {}", self.namespace.file_name().unwrap_or_default().display(), self.node)
            }
        }
    }
}

/// The foreign host, and every namespace that has a running pod of the soak's or a name.
/// They are read one after another, not at one moment.
pub(crate) fn sandboxes(cluster: &Cluster) -> Vec<Sandbox> {
    on_thread(|| {
        let (mut seen, mut sandboxes) = (HashSet::new(), Vec::new());
        let namespace = first_process(cluster, "fabric").join("root/run/netns").join(FOREIGN_HOST);
        let interfaces = File::open(&namespace).ok().and_then(|file| interfaces_in(&file)).expect("the foreign host");
        sandboxes.push(Sandbox { node: "the fabric", namespace, pod: None, interfaces });
        for node in NODES {
            let Some(root) = root(cluster, node) else { continue };
            let running = processes(&root).filter_map(|(_, process)| Some((tag_of(&process)?, process)));
            let running = running.map(|(tag, process)| (process.join("ns/net"), Some((tag, process))));
            for (namespace, pod) in running.chain(entries(&root.join("run/netns")).map(|path| (path, None))) {
                let Ok(file) = File::open(&namespace) else { continue };
                if file.metadata().is_ok_and(|metadata| seen.insert(metadata.ino()))
                    && let Some(interfaces) = interfaces_in(&file)
                {
                    sandboxes.push(Sandbox { node, namespace, pod, interfaces });
                }
            }
        }
        sandboxes
    })
}

/// The folder under `/proc` of the first process that the fabric or a node has, or last had.
pub(crate) fn first_process(cluster: &Cluster, name: &str) -> PathBuf {
    let recorded = fs::read_to_string(cluster.folder().join(format!("{name}.pid"))).unwrap_or_default();
    Path::new("/proc").join(recorded.split(' ').next().unwrap_or_default())
}

/// Where the soak sees a node's `/`, with all its mounts. `None` until the node has booted.
pub(crate) fn root(cluster: &Cluster, node: &str) -> Option<PathBuf> {
    let root = first_process(cluster, node).join("root");
    // The process starts with the machine's root, and its id may be reused once the node is off.
    let identity = |etc: PathBuf| fs::metadata(etc).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    (identity(root.join("etc"))? == identity(cluster.node_path(node, "etc"))?).then_some(root)
}

/// A node's processes: the id on that node, and the folder under its `/proc`.
pub(crate) fn processes(root: &Path) -> impl Iterator<Item = (u32, PathBuf)> + use<> {
    entries(&root.join("proc")).filter_map(|path| Some((path.file_name()?.to_str()?.parse().ok()?, path)))
}

/// The id on its node of the process whose command line has that text. A daemon's child looks the same until it becomes a
/// plugin, but comes later.
pub(crate) fn process_id(root: &Path, command: &str) -> Option<u32> {
    let runs = |process: &Path| fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains(command));
    processes(root).find(|(_, process)| runs(process)).map(|(id, _)| id)
}

/// Whether the most specific route to the address, in the namespace of that process, is by a link that passes the test.
pub(crate) fn routes_by(process: &Path, address: IpAddr, is_right: impl Fn(&str) -> bool) -> bool {
    let file = process.join(if address.is_ipv4() { "net/route" } else { "net/ipv6_route" });
    // A listing can skip routes if the table changes meanwhile.
    (0..5).any(|_| {
        let table = fs::read_to_string(&file).unwrap_or_default();
        let routes = table.lines().filter_map(parse_route).filter(|(to, ..)| to.contains(&address));
        let best = routes.max_by_key(|(to, metric, _)| (to.prefix_len(), std::cmp::Reverse(*metric)));
        best.is_some_and(|(.., link)| is_right(link))
    })
}

/// The destination, metric and link in a line of `/proc/net/route` or `ipv6_route`.
fn parse_route(line: &str) -> Option<(IpNet, u32, &str)> {
    let hex = |digits| u32::from_str_radix(digits, 16).ok();
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [link, to, _, _, _, _, metric, mask, _, _, _] => {
            let (to, length) = (Ipv4Addr::from(hex(to)?.to_ne_bytes()), hex(mask)?.count_ones());
            Some((IpNet::new(to.into(), length.try_into().ok()?).ok()?, metric.parse().ok()?, link))
        }
        [to, length, _, _, _, metric, _, _, _, link] => {
            let to = Ipv6Addr::from(u128::from_str_radix(to, 16).ok()?);
            Some((IpNet::new(to.into(), hex(length)?.try_into().ok()?).ok()?, hex(metric)?, link))
        }
        _ => None,
    }
}

pub(crate) fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().map_while(Result::ok).map(|entry| entry.path())
}

/// Runs `work` on a thread of its own, which may enter other namespaces.
pub(crate) fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// A process that has begun to exit has no environment.
fn tag_of(process: &Path) -> Option<Tag> {
    let environment = fs::read_to_string(process.join("environ")).ok()?;
    let (_, rest) = environment.split_once(pod::VARIABLE)?;
    Tag::parse(rest.strip_prefix('=')?.split_once('\0')?.0)
}

/// Moves this thread into the namespace. `None` if the file is not one, as a name is just before and after its use.
fn interfaces_in(namespace: &File) -> Option<BTreeMap<String, Interface>> {
    setns(namespace, CloneFlags::CLONE_NEWNET).ok()?;
    let mut interfaces = BTreeMap::<String, Interface>::new();
    // The C library gives up if links keep changing under it.
    for entry in (0..10).find_map(|_| getifaddrs().ok()).expect("the namespace's addresses") {
        let is_live =
            entry.flags.contains(InterfaceFlags::IFF_UP) && !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK);
        let Some(address) = entry.address.filter(|_| is_live) else { continue };
        let interface = interfaces.entry(entry.interface_name).or_default();
        if let Some(mac) = address.as_link_addr().and_then(|link| link.addr()) {
            interface.mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        } else if let Some(v4) = address.as_sockaddr_in() {
            interface.addresses.push(v4.ip().into());
        } else if let Some(v6) = address.as_sockaddr_in6().filter(|v6| !v6.ip().is_unicast_link_local()) {
            interface.addresses.push(v6.ip().into());
        }
    }
    interfaces.values_mut().for_each(|interface| interface.addresses.sort());
    Some(interfaces)
}
