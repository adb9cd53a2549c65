//! What the images and an install take of a node's disk.

use std::process::Command;

use braid_testkit::{Host, project, try_run};

use crate::Bench;
use crate::report::{Figure, Row, Target};

/// Builds and unpacks the images, and prints the bytes of their distinct layers.
const UNPACK: &str = r#"
    "$1/images/build.sh" "$2" /run/images
    cd /run/images
    for image in multus whereabouts cni-plugins; do
        mkdir -p $image/proc $image/host/opt/cni/bin
        tar -xf $image.tar
        for layer in $(jq -r '.[0].Layers[]' manifest.json); do tar -C $image -xf $layer; echo $layer >>layers; done
        mount -t proc proc $image/proc
        mount --bind /opt/cni/bin $image/host/opt/cni/bin
    done
    sort -u layers | xargs cat | wc -c"#;

/// Runs the installers as the chart does, and prints the bytes of the blocks that they fill.
const INSTALL: &str = "
    cd /run/images
    chroot cni-plugins /install-cnis >&2
    chroot multus /install_multus --type=thick >&2
    KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443 chroot whereabouts /install-whereabouts >&2
    du -sB1 /opt/cni/bin | cut -f1";

pub fn run(bench: &Bench) {
    let host = Host::new();
    let mib = |command: &mut Command| {
        let bytes = try_run(command, "").unwrap_or_else(|error| panic!("{error}"));
        Figure::Mib(bytes.trim().parse::<f64>().expect("a number of bytes") / f64::from(1 << 20))
    };
    let mut unpack = host.command("sh");
    unpack.envs(std::env::vars_os().filter(|(name, _)| name == "HOME" || name == "XDG_CACHE_HOME"));
    let layers = mib(unpack.args(["-ec", UNPACK, "sh"]).arg(project()).arg(&bench.bin));
    Row::new("All images, unpacked: their distinct layers", (layers, None)).target(Target::AtMost(30.0)).print();

    let install = |node_dir| mib(host.command("sh").args(["-ec", INSTALL]).env("BRAID_NODE_BIN_DIR", node_dir));
    let shared = install("/opt/cni/bin");
    host.sh("find /opt/cni/bin -mindepth 1 -delete");
    Row::new("What an install writes to a node's CNI folder", (shared, None))
        .reference("full copies", install(""))
        .print();
}
