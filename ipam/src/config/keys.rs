//! The keys of the `ipam` object as they are written, and their merge with the flat file.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use braid_cni::{Dns, Error, Result, Route, ip, json};
use braid_host::file;
use serde::Deserialize;

/// The flat file's name in its directory.
pub(crate) const FLAT_FILE: &str = "whereabouts.conf";

/// Upstream's, then k3s's.
const FLAT_FILE_DIRS: [&str; 4] = [
    "/etc/kubernetes/cni/net.d/whereabouts.d",
    "/etc/cni/net.d/whereabouts.d",
    "/host/etc/cni/net.d/whereabouts.d",
    "/var/lib/rancher/k3s/agent/etc/cni/net.d/whereabouts.d",
];

/// Keys that are not here, such as `leader_*` and `etcd_*`, are accepted and have no effect.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Keys {
    pub(super) r#type: String,
    pub(super) range: String,
    pub(super) range_start: String,
    pub(super) range_end: String,
    pub(super) exclude: Vec<String>,
    #[serde(rename = "ipRanges")]
    pub(super) ip_ranges: Vec<RangeKeys>,
    pub(super) gateway: String,
    pub(super) routes: Vec<Route>,
    pub(super) dns: Dns,
    pub(super) addresses: Vec<AddressKeys>,
    pub(super) network_name: String,
    pub(super) enable_overlapping_ranges: Option<bool>,
    pub(super) node_slice_size: String,
    pub(super) storage: String,
    pub(super) sticky: Option<bool>,
    pub(super) reserve_requested_ips: Option<bool>,
    pub(crate) kubernetes: KubernetesKeys,
    pub(super) configuration_path: String,
    pub(crate) log_level: String,
    pub(crate) log_file: String,
    /// Where the flat file was found.
    #[serde(skip)]
    flat_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct RangeKeys {
    pub(super) range: String,
    #[serde(deserialize_with = "ip::optional_addr")]
    pub(super) range_start: Option<IpAddr>,
    #[serde(deserialize_with = "ip::optional_addr")]
    pub(super) range_end: Option<IpAddr>,
    pub(super) exclude: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct AddressKeys {
    pub(super) address: String,
    #[serde(deserialize_with = "ip::optional_addr")]
    pub(super) gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct KubernetesKeys {
    pub(crate) kubeconfig: String,
}

impl Keys {
    /// Fills in from the first flat file that exists. `locate` turns a path on the host into one of this process.
    pub(crate) fn with_flat_file(mut self, locate: impl Fn(&Path) -> PathBuf) -> Result<Self> {
        let configured = Some(PathBuf::from(&self.configuration_path)).filter(|path| !path.as_os_str().is_empty());
        // The key names either the file or, as the installer writes it, the directory.
        let configured = configured.map(|path| if locate(&path).is_dir() { path.join(FLAT_FILE) } else { path });
        for path in configured.into_iter().chain(FLAT_FILE_DIRS.map(|dir| Path::new(dir).join(FLAT_FILE))) {
            if let Some(text) = file::read(&locate(&path), json::MAX_INPUT)? {
                let keys = json::parse(&text, "the flat file").and_then(|value| json::decode(&value));
                self.fill_from(keys.map_err(|error: Error| error.within(path.display()))?);
                self.flat_file = Some(path);
                break;
            }
        }
        Ok(self)
    }

    pub(super) fn fill_from(&mut self, file: Keys) {
        macro_rules! fill {
            ($($($key:ident).+),+) => {$(if self.$($key).+.is_empty() { self.$($key).+ = file.$($key).+; })+};
        }
        fill!(range, range_start, range_end, exclude, ip_ranges, gateway, routes, addresses, network_name);
        fill!(dns.nameservers, dns.domain, dns.search, dns.options);
        fill!(node_slice_size, kubernetes.kubeconfig, configuration_path, log_level, log_file);
        self.reserve_requested_ips = self.reserve_requested_ips.or(file.reserve_requested_ips);
        // A default for the whole cluster must not break the networks that cannot use it.
        if self.enable_overlapping_ranges != Some(false) {
            fill!(storage);
            self.sticky = self.sticky.or(file.sticky.filter(|_| self.node_slice_size.is_empty()));
        }
    }

    /// The Kubernetes name of this node.
    pub(crate) fn node_name(&self) -> Result<String> {
        let beside_flat_file = self.flat_file.as_ref().map(|path| path.with_file_name("nodename"));
        let configured =
            (!self.configuration_path.is_empty()).then(|| Path::new(&self.configuration_path).join("nodename"));
        let files = configured.into_iter().chain(beside_flat_file).chain(["/etc/hostname".into()]);
        let from_files = files.filter_map(|path| std::fs::read_to_string(path).ok());
        let from_kernel = std::iter::once_with(|| nix::unistd::gethostname().ok()?.into_string().ok()).flatten();
        (std::env::var("NODENAME").into_iter().chain(from_files).chain(from_kernel))
            // The kubelet lower-cases the host name too.
            .map(|name| name.trim().to_ascii_lowercase())
            .find(|name| !name.is_empty())
            .ok_or_else(|| Error::config("the node has no name; set NODENAME on the Whereabouts DaemonSet"))
    }
}
