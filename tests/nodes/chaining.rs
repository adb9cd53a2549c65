//! Another installer adds its plugin to Multus's config, as Istio's does.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_testkit::RELEASE;
use serde_json::json;

use crate::installer::{Installer, configs};
use crate::site::{BIN_DIR, CONF_DIR, ON_METAL, Site};

/// The daemon looks at its config every second.
const SEVERAL_POLLS: Duration = Duration::from_secs(3);

/// Each config, with what any rewriting of it would change.
fn versions(conf_dir: &Path) -> Vec<(PathBuf, u64, i64, i64)> {
    let version = |path: PathBuf| {
        let file = path.metadata().ok()?;
        Some((path, file.ino(), file.mtime(), file.mtime_nsec()))
    };
    configs(conf_dir).into_iter().filter_map(version).collect()
}

#[test]
fn a_chained_plugin_is_called_until_its_installer_removes_it_and_nobody_keeps_rewriting_the_config() {
    let site = Site::with(ON_METAL);
    site.create_macvlan("mesh", "macvlan", &json!({"type": "host-local", "subnet": "10.71.0.0/24"}));
    let start = |name| {
        let pod = site.create_pod("default", name, ON_METAL, "mesh");
        assert_eq!(pod.wait_running().addresses("net1").len(), 1);
        pod
    };
    let calls = |call: &str| {
        let log = std::fs::read_to_string(site.node_path(ON_METAL, "/var/log/chained-plugin.log")).unwrap_or_default();
        log.lines().filter(|line| *line == call).count()
    };
    let conf_dir = site.node_path(ON_METAL, CONF_DIR);
    let earlier = start("before-the-mesh");

    let installer = Installer::start(&conf_dir, &site.node_path(ON_METAL, BIN_DIR));
    std::thread::sleep(SEVERAL_POLLS);
    let settled = versions(&conf_dir);
    let first = start("first");
    assert_eq!(calls("ADD first"), 1, "{settled:?}");

    site.restart(&[RELEASE], ON_METAL);
    let second = start("second");
    assert_eq!(calls("ADD second"), 1, "{settled:?}");
    // The runtime now calls the network by another name than at the earlier pod's ADD.
    earlier.delete();
    first.delete();
    assert_ne!(calls("DEL first"), 0);
    assert_eq!(versions(&conf_dir), settled);
    installer.stop();

    // Its executable has gone too, so no pod would start if Multus put the plugin back.
    std::thread::sleep(SEVERAL_POLLS);
    let later = start("after-the-mesh");
    let settled = versions(&conf_dir);
    later.delete();
    second.delete();
    assert_eq!(versions(&conf_dir), settled);
    assert_eq!(site.on_node(ON_METAL, "find /var/lib/cni/networks/mesh -name '10.*'"), "");
}
