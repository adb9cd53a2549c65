//! The flat file, which has the node's defaults for every network, and the node's name.

use std::path::{Path, PathBuf};

use braid_cni::{Error, Result, json};
use braid_host::file;
use braid_netconf::whereabouts::Keys;

/// The flat file's name in its directory.
pub(crate) const FLAT_FILE: &str = "whereabouts.conf";

/// Upstream's, then k3s's.
const DIRECTORIES: [&str; 4] = [
    "/etc/kubernetes/cni/net.d/whereabouts.d",
    "/etc/cni/net.d/whereabouts.d",
    "/host/etc/cni/net.d/whereabouts.d",
    "/var/lib/rancher/k3s/agent/etc/cni/net.d/whereabouts.d",
];

/// The keys in the file at `path`, if it exists.
fn read(path: &Path) -> Result<Option<Keys>> {
    let Some(text) = file::read(path, json::MAX_INPUT)? else { return Ok(None) };
    let keys = json::parse(&text, "the flat file").and_then(|value| json::decode(&value));
    keys.map(Some).map_err(|error: Error| error.within(braid_host::root::display(path)))
}

/// The keys in the file that the installer writes, for a program in its pod.
pub fn installed() -> Option<Keys> {
    read(&super::install::Layout::from_env().ok()?.flat_file()).ok()?
}

/// Fills in from the first flat file that exists. `locate` turns a path on the host into one of this process.
pub(crate) fn fill_in(mut keys: Keys, locate: impl Fn(&Path) -> PathBuf) -> Result<Keys> {
    let configured = Some(PathBuf::from(&keys.configuration_path)).filter(|path| !path.as_os_str().is_empty());
    // The key names either the file or, as the installer writes it, the directory.
    let configured = configured.map(|path| if locate(&path).is_dir() { path.join(FLAT_FILE) } else { path });
    for path in configured.into_iter().chain(DIRECTORIES.map(|dir| Path::new(dir).join(FLAT_FILE))) {
        if let Some(defaults) = read(&locate(&path))? {
            keys.fill_from(defaults);
            keys.flat_file = Some(path);
            break;
        }
    }
    Ok(keys)
}

/// The Kubernetes name of this node.
pub(crate) fn node_name(keys: &Keys) -> Result<String> {
    let beside_flat_file = keys.flat_file.as_ref().map(|path| path.with_file_name("nodename"));
    let configured =
        (!keys.configuration_path.is_empty()).then(|| Path::new(&keys.configuration_path).join("nodename"));
    let installed = DIRECTORIES.map(|dir| Path::new(dir).join("nodename"));
    let files = configured.into_iter().chain(beside_flat_file).chain(installed).chain(["/etc/hostname".into()]);
    let from_files = files.filter_map(|path| std::fs::read_to_string(path).ok());
    let from_kernel = std::iter::once_with(|| nix::unistd::gethostname().ok()?.into_string().ok()).flatten();
    (std::env::var("NODENAME").into_iter().chain(from_files).chain(from_kernel))
        // The kubelet lower-cases the host name too.
        .map(|name| name.trim().to_ascii_lowercase())
        .find(|name| !name.is_empty())
        .ok_or_else(|| Error::config("the node has no name; set NODENAME on the Whereabouts DaemonSet"))
}
