//! Decides what to take off a node, in an order that leaves it able to start pods after every step.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;

const MULTUS: [&str; 2] = ["multus", "multus-shim"];

/// What a scan of the node found.
#[derive(Default)]
pub(crate) struct Node {
    pub configs: Vec<Config>,
    /// The files `FOLDER/NAME/*.conf`, whose plugins a runtime adds to the network called NAME.
    pub drop_ins: Vec<Config>,
    pub credentials: Vec<PathBuf>,
    /// Only Braid's.
    pub executables: Vec<PathBuf>,
    /// The files that launchers run, each with its launchers.
    pub shared: BTreeMap<PathBuf, Vec<PathBuf>>,
}

/// A file that names CNI plugins.
pub(crate) struct Config {
    path: PathBuf,
    plugins: BTreeSet<String>,
    /// The network's name.
    name: Option<String>,
    /// The primary's file as the Multus daemon sees it, in a configuration that the daemon wrote.
    cluster_network: Option<PathBuf>,
    /// The plugins that a Multus configuration runs itself, as against those that are chained beside it.
    delegates: BTreeSet<String>,
}

impl Config {
    pub(crate) fn parse(path: PathBuf, text: &[u8]) -> Option<Self> {
        let (config, mut plugins) = (serde_json::from_slice(text).ok()?, BTreeSet::new());
        collect_types(&config, &mut plugins);
        let name = config["name"].as_str().map(Into::into);
        let mut listed = config["plugins"].as_array().into_iter().flatten();
        let multus = listed.find(|plugin| MULTUS.iter().any(|kind| plugin["type"] == *kind)).unwrap_or(&config);
        let (cluster_network, mut delegates) = (multus["clusterNetwork"].as_str().map(Into::into), BTreeSet::new());
        collect_types(&multus["delegates"], &mut delegates);
        (!plugins.is_empty()).then_some(Self { path, plugins, name, cluster_network, delegates })
    }

    fn is_multus(&self) -> bool {
        MULTUS.iter().any(|name| self.plugins.contains(*name))
    }

    /// Whether this Multus configuration has `other` as its primary. The daemon names the file, and thin mode copies it.
    fn delegates_to(&self, other: &Self) -> bool {
        match &self.cluster_network {
            Some(path) => path.file_name() == other.path.file_name(),
            None => self.delegates == other.plugins,
        }
    }

    fn has_drop_in(&self, file: &Self) -> bool {
        self.name.as_ref().is_some_and(|name| file.path.parent() == Some(&self.path.with_file_name(name)))
    }
}

/// At any depth, since plugins name others under `ipam`, `delegate` and keys of their own.
fn collect_types(value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_types(item, found)),
        Value::Object(fields) => {
            for (key, value) in fields {
                match value {
                    Value::String(name) if key.eq_ignore_ascii_case("type") => drop(found.insert(name.clone())),
                    _ => collect_types(value, found),
                }
            }
        }
        _ => {}
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Gives the primary's configuration back the name that `renameConfFile` took from it.
    Restore {
        from: PathBuf,
        to: PathBuf,
    },
    Remove(PathBuf),
    /// Also removes the file's folder once it is empty.
    RemoveCredential(PathBuf),
    /// An executable of ours that stands where the primary's own once did.
    Keep(PathBuf),
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Restore { from, to } => write!(out, "rename {} to {}", from.display(), to.display()),
            Self::Remove(path) | Self::RemoveCredential(path) => write!(out, "remove {}", path.display()),
            Self::Keep(path) => write!(out, "keep {}, which the primary CNI needs", path.display()),
        }
    }
}

pub(crate) fn steps(node: &Node) -> Vec<Step> {
    let (ours, others): (Vec<_>, Vec<_>) = node.configs.iter().partition(|config| config.is_multus());
    let mut steps = Vec::new();
    let (mut primaries, not_loaded): (Vec<_>, Vec<_>) = others.into_iter().partition(|config| is_loaded(&config.path));
    if let Some((config, to)) = renamed_primary(&ours, &primaries, &not_loaded) {
        steps.push(Step::Restore { from: config.path.clone(), to });
        primaries.push(config);
    }
    // Cilium gives the files that it displaces a suffix, and may give them their names back.
    let in_use = |path: &Path| is_loaded(path) || has_extension(path, &["cilium_bak"]);
    steps.extend(ours.iter().filter(|config| in_use(&config.path)).map(|config| Step::Remove(config.path.clone())));
    steps.extend(node.credentials.iter().cloned().map(Step::RemoveCredential));

    let drop_ins = node.drop_ins.iter().filter(|file| primaries.iter().any(|config| config.has_drop_in(file)));
    let named = primaries.iter().copied().chain(drop_ins).flat_map(|config| &config.plugins);
    let mut needed: BTreeSet<_> = named.map(String::as_str).collect();
    // containerd runs loopback for every pod, and flannel runs two plugins that its configuration need not name.
    needed.insert("loopback");
    if needed.contains("flannel") {
        needed.extend(["bridge", "host-local"]);
    }
    steps.extend(node.executables.iter().cloned().map(|path| {
        let name = path.file_name().and_then(|name| name.to_str());
        if name.is_some_and(|name| needed.contains(name)) { Step::Keep(path) } else { Step::Remove(path) }
    }));
    for (path, launchers) in &node.shared {
        let is_needed = launchers.iter().any(|launcher| steps.contains(&Step::Keep(launcher.clone())));
        steps.push(if is_needed { Step::Keep(path.clone()) } else { Step::Remove(path.clone()) });
    }
    steps
}

/// The file that `renameConfFile` moved aside, and its former name. Beside a loaded file, which may be a leftover of
/// another CNI, only the Multus configuration tells it from a user's backup.
fn renamed_primary<'a>(
    ours: &[&Config],
    loaded: &[&Config],
    not_loaded: &[&'a Config],
) -> Option<(&'a Config, PathBuf)> {
    let is_in_use = |config: &Config| ours.iter().any(|multus| multus.delegates_to(config));
    if loaded.iter().any(|config| is_in_use(config)) {
        return None;
    }
    let renamed = not_loaded.iter().filter_map(|config| Some((*config, former_name(&config.path)?)));
    let mut renamed = renamed.filter(|(_, former)| loaded.iter().all(|config| config.path != *former));
    renamed.clone().find(|(config, _)| is_in_use(config)).or_else(|| renamed.next().filter(|_| loaded.is_empty()))
}

/// Whether a runtime reads a file of this name.
fn is_loaded(path: &Path) -> bool {
    has_extension(path, &["conf", "conflist", "json"])
}

fn former_name(path: &Path) -> Option<PathBuf> {
    Some(path.with_extension("")).filter(|former| has_extension(path, &["old"]) && is_loaded(former))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|extension| found == *extension))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIM: &str = r#"{"type": "multus-shim"}"#;
    const CALICO: &str = r#"{"plugins": [{"type": "calico", "ipam": {"type": "host-local"}}, {"Type": "portmap"}]}"#;

    fn plan(configs: &[(&str, &str)], executables: &[&str]) -> Vec<String> {
        let node = Node {
            configs: configs.iter().filter_map(|(name, text)| Config::parse(name.into(), text.as_bytes())).collect(),
            executables: executables.iter().map(PathBuf::from).collect(),
            ..Node::default()
        };
        steps(&node).iter().map(|step| step.to_string().replace(", which the primary CNI needs", "")).collect()
    }

    #[test]
    fn our_configuration_goes_before_our_executables_and_the_primarys_plugins_stay() {
        let configs = [("00-multus.conf", SHIM), ("10-canal.conflist", CALICO)];
        assert_eq!(
            plan(&configs, &["host-local", "loopback", "macvlan", "multus-shim", "portmap"]),
            [
                "remove 00-multus.conf",
                "keep host-local",
                "keep loopback",
                "remove macvlan",
                "remove multus-shim",
                "keep portmap"
            ]
        );
    }

    #[test]
    fn flannel_keeps_the_plugins_that_it_runs_unasked() {
        let configs = [("10-flannel.conflist", r#"{"plugins": [{"type": "flannel"}]}"#)];
        assert_eq!(plan(&configs, &["bridge", "host-local", "ptp"]), ["keep bridge", "keep host-local", "remove ptp"]);
    }

    #[test]
    fn a_renamed_primary_comes_back_before_our_configuration_goes() {
        let thin = r#"{"plugins": [{"type": "multus", "delegates": [{"type": "ptp"}]}]}"#;
        assert_eq!(
            plan(&[("00-multus.conflist", thin), ("10-canal.conflist.old", CALICO)], &["portmap", "ptp"]),
            [
                "rename 10-canal.conflist.old to 10-canal.conflist",
                "remove 00-multus.conflist",
                "keep portmap",
                "remove ptp"
            ]
        );
    }

    #[test]
    fn beside_another_cnis_leftover_the_file_that_multus_used_comes_back() {
        let thick = r#"{"type": "multus-shim", "clusterNetwork": "/host/etc/cni/net.d/10-canal.conflist.old"}"#;
        let thin = format!(r#"{{"type": "multus", "delegates": [{CALICO}]}}"#);
        let (backup, leftover) =
            (("05-ptp.conf.old", r#"{"type": "ptp"}"#), ("87-podman.conf", r#"{"type": "bridge"}"#));
        let chained = [thick, &thin].map(|multus| format!(r#"{{"plugins": [{multus}, {{"type": "istio-cni"}}]}}"#));
        for multus in [thick, &thin, &chained[0], &chained[1]] {
            let (multus, renamed) = (("00-multus.conf", multus), ("10-canal.conflist.old", CALICO));
            assert_eq!(
                plan(&[multus, backup, renamed, leftover], &["portmap"]),
                ["rename 10-canal.conflist.old to 10-canal.conflist", "remove 00-multus.conf", "keep portmap"]
            );
            // The primary has written its file again since Multus stopped.
            assert_eq!(plan(&[multus, ("10-canal.conflist", CALICO), renamed], &[]), ["remove 00-multus.conf"]);
        }
    }

    #[test]
    fn an_old_file_stays_old_beside_a_live_primary() {
        assert!(
            plan(&[("05-flannel.conf.old", r#"{"type": "flannel"}"#), ("10-canal.conflist", CALICO)], &[]).is_empty()
        );
    }

    #[test]
    fn a_file_that_cilium_displaced_goes_but_a_users_backup_stays() {
        let configs = [("00-multus.conf.cilium_bak", SHIM), ("00-multus.conf.mine", SHIM)];
        assert_eq!(plan(&configs, &[]), ["remove 00-multus.conf.cilium_bak"]);
    }
}
