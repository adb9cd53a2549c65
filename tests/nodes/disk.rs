//! What the three installers leave in a node's CNI folder. They run in a stand-in for their images, with no cluster.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use braid_testkit::{Cni, Daemon, Host, braid, go_plugins_dir, in_parallel, try_run, wait_until};
use serde_json::json;

const BIN: &str = "/opt/cni/bin";
const CNIS: &str = "/install-cnis";
const MULTUS: &str = "/install_multus --type=thick";
const WHEREABOUTS: &str = "/install-whereabouts";
const REFERENCE: [&str; 5] = ["bridge", "host-local", "loopback", "macvlan", "portmap"];

/// A root with the images' layout. Its `cni-plugins` ends with its name, as a stand-in for another version.
struct Image<'a> {
    host: &'a Host,
    name: &'static str,
}

impl<'a> Image<'a> {
    /// Only with the reference plugins, which are quick to copy.
    fn new(host: &'a Host, name: &'static str) -> Self {
        host.sh(&format!(
            "mkdir /run/{name}; cd /run/{name}; mkdir -p lib proc opt/cni/bin host/opt/cni/bin
            mount -t proc proc proc; mount --bind {BIN} host{BIN}
            cp {} lib/cni-plugins; printf {name} >>lib/cni-plugins; ln -s lib/cni-plugins install-cnis
            for plugin in {}; do ln -s /lib/cni-plugins opt/cni/bin/$plugin; done",
            braid("bridge").display(),
            REFERENCE.join(" ")
        ));
        Self { host, name }
    }

    fn with_braid(self) -> Self {
        self.host.sh(&format!(
            "cd /run/{}; touch lib/braid; mount --bind {} lib/braid
            for path in install_multus install-whereabouts opt/cni/bin/dhcp; do ln -s /lib/braid $path; done",
            self.name,
            braid("dhcp").display()
        ));
        self
    }

    fn command(&self, installer: &str) -> Command {
        let mut command = self.host.command("chroot");
        command.arg(format!("/run/{}", self.name)).args(installer.split(' ')).env("BRAID_NODE_BIN_DIR", BIN);
        command.envs([("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "6443")]);
        command
    }

    fn install(&self, installer: &str) {
        try_run(&mut self.command(installer), "").unwrap();
    }
}

/// The sizes of the distinct files in the CNI folder that are too large to be launchers.
fn executables(host: &Host) -> Vec<u64> {
    let sizes =
        host.sh(&format!("find {BIN}/ -type f -size +1k -printf '%i %s\\n' | sort -u | cut -d' ' -f2 | sort -n"));
    sizes.lines().map(|size| size.parse().unwrap()).collect()
}

fn image_of(host: &Host, plugin: &str) -> String {
    host.sh(&format!("tail -c3 {BIN}/.braid/{plugin}"))
}

fn assert_run(host: &Host, plugins: &[&str]) {
    let answers = host.sh(&format!("for name in {}; do {BIN}/$name --version; done", plugins.join(" ")));
    assert_eq!(answers.lines().map(|line| line.split_once(" (Braid) ").unwrap().0).collect::<Vec<_>>(), plugins);
}

fn is_braid(host: &Host, plugin: &str) -> bool {
    host.sh(&format!("{BIN}/{plugin} 2>&1")).contains("(Braid)")
}

#[test]
fn installers_that_run_at_once_write_each_executable_once_and_its_plugins_work() {
    let host = Host::new();
    let image = Image::new(&host, "one").with_braid();
    in_parallel(&[CNIS, MULTUS, WHEREABOUTS], 3, |installer| image.install(installer));
    let size = |name| braid(name).metadata().unwrap().len();
    assert_eq!(executables(&host), [size("bridge") + 3, size("dhcp")]);
    assert_run(&host, &["bridge", "dhcp", "multus-shim", "passthru", "whereabouts"]);
    host.sh(&format!("setpriv --reuid=65534 {BIN}/bridge --version"));

    let pod = host.sandbox("pod");
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/24"});
    let call = Cni::new(&pod, &json!({"cniVersion": "1.0.0", "name": "net", "type": "bridge", "ipam": ipam}));
    let call = call.path(&[BIN.as_ref()]).plugin(format!("{BIN}/bridge"));
    call.add();
    assert_eq!(pod.addresses("net1"), ["10.1.0.2/24"]);
    call.del();
    // Upstream's plugins start their delegates as its daemon and containerd do.
    let call = call.plugin(go_plugins_dir().join("bridge"));
    call.add();
    assert_eq!(pod.addresses("net1"), ["10.1.0.3/24"]);

    assert_eq!(image_of(&host, "dhcp"), "one", "the plugin is the small executable");
    // The next installer must not take the daemon's executable, which has no launcher of its own, for a leftover.
    image.install(MULTUS);
    let mut by_hand = host.command(format!("{BIN}/dhcp"));
    by_hand.args(["daemon", "-socketpath", "/run/by-hand.sock"]);
    let daemon = Daemon::start(by_hand);
    wait_until("the daemon to listen", || host.path("/run/by-hand.sock").exists());
    assert_eq!(std::fs::read_to_string(format!("/proc/{}/comm", daemon.id())).unwrap(), "dhcp\n");
    let ipam = json!({"type": "dhcp", "daemonSocketPath": "/run/by-hand.sock"});
    let status = Cni::on(&host, &json!({"cniVersion": "1.1.0", "name": "net", "type": "macvlan", "ipam": ipam}));
    status.path(&[BIN.as_ref()]).plugin("dhcp").must("STATUS");
}

#[test]
fn the_dhcp_daemons_executable_comes_and_goes_with_the_plugins_launcher() {
    let host = Host::new();
    let image = Image::new(&host, "one").with_braid();
    image.install(CNIS);
    host.sh(&format!("rm {BIN}/.braid/dhcp-daemon"));
    let error = host.try_sh(&format!("{BIN}/dhcp daemon")).unwrap_err();
    assert!(error.contains("cannot run /opt/cni/bin/.braid/dhcp-daemon: No such file"), "{error}");
    image.install(CNIS);
    assert!(host.sh(&format!("{BIN}/dhcp daemon --help")).contains("socketpath"));

    try_run(image.command(CNIS).env_remove("BRAID_NODE_BIN_DIR"), "").unwrap();
    try_run(image.command(CNIS).env_remove("BRAID_NODE_BIN_DIR"), "").unwrap();
    assert_eq!(host.files(&format!("{BIN}/.braid")), [""; 0]);
    assert!(host.sh(&format!("{BIN}/dhcp daemon --help")).contains("socketpath"), "a full copy has the daemon");
}

#[test]
fn overwriting_one_name_in_place_spares_the_others_and_frees_its_executable() {
    let host = Host::new();
    let (old, new) = (Image::new(&host, "old"), Image::new(&host, "new"));
    old.install(CNIS);
    host.sh(&format!("cat {}/portmap >{BIN}/portmap", go_plugins_dir().display()));
    assert_run(&host, &["bridge", "host-local"]);

    try_run(new.command(CNIS).env("SKIP_CNI_BINARIES", "portmap"), "").unwrap();
    assert!(!is_braid(&host, "portmap"));
    assert_eq!(host.files(&format!("{BIN}/.braid")), REFERENCE[..4]);
    assert_eq!(executables(&host).len(), 2, "the new one and upstream's portmap");
}

#[test]
fn names_that_an_upgrade_leaves_out_keep_their_version_and_a_renamed_launcher_works() {
    let host = Host::new();
    let (old, new) = (Image::new(&host, "old"), Image::new(&host, "new"));
    old.install(CNIS);
    host.sh(&format!("mv {BIN}/portmap {BIN}/renamed"));
    try_run(new.command(CNIS).env("SKIP_CNI_BINARIES", "portmap").env("UPDATE_CNI_BINARIES", "false"), "").unwrap();
    assert_eq!(image_of(&host, "bridge"), "old");
    try_run(new.command(CNIS).env("SKIP_CNI_BINARIES", "portmap,macvlan"), "").unwrap();
    assert_eq!(["bridge", "macvlan", "portmap"].map(|name| image_of(&host, name)), ["new", "old", "old"]);
    assert!(host.sh(&format!("{BIN}/renamed --version")).starts_with("portmap (Braid)"));
    new.install(CNIS);
    assert_eq!(executables(&host).len(), 1);
}

#[test]
fn plugins_always_start_while_installers_of_two_versions_race_and_are_killed() {
    let host = Host::new();
    let images = [Image::new(&host, "old"), Image::new(&host, "new")];
    images[0].install(CNIS);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..10_000).take_while(|_| !is_over.load(Ordering::Relaxed)).for_each(|_| assert_run(&host, &REFERENCE));
        });
        in_parallel(&images, 2, |image| {
            for round in 0..25 {
                let mut installer = Daemon::start(image.command(CNIS));
                std::thread::sleep(Duration::from_millis(round * 6));
                installer.kill();
            }
        });
        is_over.store(true, Ordering::Relaxed);
    });
    images[1].install(CNIS);
    assert_eq!(REFERENCE.map(|name| image_of(&host, name)), ["new"; 5]);
    assert_eq!((host.files(BIN).len(), executables(&host).len()), (2 * REFERENCE.len(), 1));
}

#[test]
fn on_a_full_disk_the_same_version_installs_and_another_leaves_the_plugins_working() {
    let host = Host::new();
    let (old, new) = (Image::new(&host, "old"), Image::new(&host, "new"));
    old.install(CNIS);
    let before = host.files(BIN);
    host.sh("mount -o remount,size=$(df --output=used /opt/cni | tail -1 | tr -d ' ')k /opt/cni");
    old.install(CNIS);
    let error = try_run(&mut new.command(CNIS), "").unwrap_err();
    assert!(error.contains("cannot write /host/opt/cni/bin/.braid/bridge: No space left"), "{error}");
    assert_eq!(host.files(BIN), before);
    assert_run(&host, &REFERENCE);
}

#[test]
fn a_node_path_that_is_unknown_or_unfit_for_a_launcher_gives_full_copies() {
    let host = Host::new();
    let image = Image::new(&host, "one");
    for node_dir in ["", "opt/cni/bin", "/opt/my plugins", "/opt/two\nlines", &"/long".repeat(22)] {
        image.install(CNIS);
        let mut command = host.command("sh");
        command.args(["-c", "chroot /run/one /install-cnis 2>&1"]).env("BRAID_NODE_BIN_DIR", node_dir);
        let log = try_run(&mut command, "").unwrap();
        assert_eq!(log.contains("bridge as a full copy, since BRAID_NODE_BIN_DIR"), !node_dir.is_empty(), "{log}");
        host.sh(&format!("cmp {BIN}/bridge /run/one/lib/cni-plugins"));
        try_run(&mut command, "").unwrap();
        assert_eq!(host.files(BIN), REFERENCE);
    }
}

#[test]
fn a_plugin_that_was_added_to_the_image_is_copied_whole() {
    let host = Host::new();
    let image = Image::new(&host, "one");
    host.sh(&format!("cp {}/static /run/one{BIN}/", go_plugins_dir().display()));
    image.install(CNIS);
    host.sh(&format!("cmp {BIN}/static /run/one{BIN}/static"));
}

#[test]
fn the_folder_may_be_behind_a_link_and_damage_to_it_is_repaired() {
    let host = Host::new();
    let image = Image::new(&host, "one");
    host.sh(&format!("ln -s {BIN} /run/linked; echo theirs >/run/theirs; ln -s /run/theirs {BIN}/bridge"));
    for damage in ["true", "rm -r .braid", "chmod -x .braid/bridge macvlan", "echo broken >.braid/portmap"] {
        host.sh(&format!("cd {BIN}; {damage}"));
        try_run(image.command(CNIS).env("BRAID_NODE_BIN_DIR", "/run/linked/"), "").unwrap();
        assert_run(&host, &REFERENCE);
        assert_eq!(executables(&host).len(), 1, "{damage}");
    }
    assert_eq!(host.read("/run/theirs").unwrap(), "theirs\n");
}

#[test]
fn the_cleanup_keeps_a_shared_executable_only_while_the_primary_needs_its_launcher() {
    let host = Host::new();
    Image::new(&host, "one").install(CNIS);
    host.write("/etc/cni/net.d/10-primary.conf", r#"{"type": "bridge", "ipam": {"type": "host-local"}}"#);
    let restore = |names| host.sh(&format!("cd {}; cp {names} {BIN}/", go_plugins_dir().display()));
    let clean = |flags| host.sh(&format!("{} {flags}", braid("node-cleanup").display()));
    restore("host-local");
    let (before, planned) = (host.files(BIN), clean("--dry-run"));
    assert_eq!(host.files(BIN), before);
    assert_eq!(clean(""), planned);
    assert_eq!(host.files(BIN), [".braid/bridge", ".braid/loopback", "bridge", "host-local", "loopback"]);
    assert_run(&host, &["bridge", "loopback"]);

    restore("bridge loopback");
    clean("");
    assert_eq!(host.sh(&format!("ls -A {BIN}")), "bridge\nhost-local\nloopback\n");
}
