//! Every command of docs/operations.md, as it is written there.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use braid_testkit::{BUSYBOX, Cluster, NODES, RELEASE, braid_dir, items, project, text, try_run};

use super::rollout;
use crate::release::Build::{Current, LastRelease};

/// The cluster runs the last release and has no pods with extra networks, and ends in the same release.
pub fn run(cluster: &Cluster) {
    let page = Page::read(cluster);
    cluster.kubectl(&["delete", "net-attach-def", "--all"]);
    let example = std::fs::read_to_string(project().join("examples/macvlan-whereabouts.yaml")).unwrap();
    // Its two pods leave one address free.
    cluster.apply(&example.replace("busybox:1.37", BUSYBOX).replace("192.168.50.10", "192.168.50.47"));
    let first = addresses(cluster, 2);

    page.run("helm get values");
    assert!(page.shell("cat networks.yaml").unwrap().contains("192.168.50.47"));
    // As the page says, the images' tags are removed, and with them the keys that held nothing else.
    page.shell("sed -i -E '/^ *(tag|image|thickPlugin|cniplugins):/d' values.yaml").unwrap();
    page.repeat("helm upgrade");
    cluster.wait_for_rollout();
    NODES.into_iter().for_each(|node| rollout::assert_runs(cluster, node, Current));
    assert_eq!(addresses(cluster, 2), first);

    scale(cluster, 4);
    cluster.wait("a pod that finds the range full", || {
        let events = cluster.kubectl(&["get", "events", "--field-selector=reason=FailedCreatePodSandBox"]);
        events.lines().any(|line| line.contains("storage-client") && line.contains("full")).then_some(())
    });
    page.run("kubectl braid pools");
    let grown = addresses(cluster, 4);
    assert!(grown.is_superset(&first), "{grown:?}");

    page.run("rollout restart");
    let renumbered = addresses(cluster, 4);
    assert!(renumbered.iter().all(|address| address.starts_with("192.168.60.")), "{renumbered:?}");

    let snapshot = cluster.snapshot();
    scale(cluster, 5);
    addresses(cluster, 5);
    cluster.restore(&snapshot);
    assert_eq!(addresses(cluster, 4), renumbered);

    page.run("kubectl drain");
    cluster.stop_node("node2");
    page.run("kubectl delete node");
    cluster.start_node("node2");
    page.repeat("kubectl braid check");
    let moved = addresses(cluster, 4);
    page.repeat("kubectl braid doctor");

    page.run("--replicas=0");
    page.run("helm rollback");
    cluster.wait_for_rollout();
    NODES.into_iter().for_each(|node| rollout::assert_runs(cluster, node, LastRelease));
    assert_eq!(addresses(cluster, 4), moved);
    assert_eq!(*page.not_run.borrow(), BTreeSet::new(), "each block of the page is to be run here");
}

fn scale(cluster: &Cluster, replicas: usize) {
    cluster.kubectl(&["scale", "deployment/storage-client", &format!("--replicas={replicas}")]);
}

/// Waits until the Deployment has just `count` pods, and gives the addresses that their kernels have. Those must be
/// distinct, and the only ones that are reserved.
fn addresses(cluster: &Cluster, count: usize) -> BTreeSet<String> {
    cluster.wait(&format!("{count} pods, each with an address of its own that is reserved"), || {
        let names = |args: &[&str]| {
            Vec::from_iter(items(&cluster.get(args)["items"]).map(|item| text(&item["metadata"]["name"]).to_owned()))
        };
        let pods = Some(names(&["pods", "-lapp=storage-client"])).filter(|pods| pods.len() == count)?;
        let address = |pod: &String| {
            let line = cluster.pod("default", pod).try_exec("ip -4 -o address show dev net1").ok()?;
            Some(line.split_whitespace().nth(3)?.split('/').next()?.to_owned())
        };
        let held: BTreeSet<_> = pods.iter().map(address).collect::<Option<_>>()?;
        let reserved = BTreeSet::from_iter(names(&["overlappingrangeipreservations", "-A"]));
        (held.len() == count && held == reserved).then_some(held)
    })
}

struct Page<'a> {
    cluster: &'a Cluster,
    folder: PathBuf,
    not_run: RefCell<BTreeSet<String>>,
}

impl<'a> Page<'a> {
    fn read(cluster: &'a Cluster) -> Self {
        let page = std::fs::read_to_string(project().join("docs/operations.md")).unwrap();
        let blocks = page.split("```").skip(1).step_by(2).map(|block| block.strip_prefix("sh\n").unwrap().to_owned());
        Self { cluster, folder: cluster.scratch(), not_run: RefCell::new(blocks.collect()) }
    }

    /// Runs the block that has these words, which must succeed.
    fn run(&self, words: &str) {
        let block = self.take(words);
        self.shell(&block).unwrap_or_else(|error| panic!("{block}\n{error}"));
    }

    /// For a block that ends with a verdict on the cluster, which may need a moment to settle. Its last line is repeated.
    fn repeat(&self, words: &str) {
        let block = self.take(words);
        let (steps, verdict) = block.trim_end().rsplit_once('\n').unwrap_or(("", &block));
        self.shell(steps).unwrap_or_else(|error| panic!("{steps}\n{error}"));
        self.cluster.wait(verdict, || self.shell(verdict).inspect_err(|error| eprintln!("{verdict}: {error}")).ok());
    }

    fn take(&self, words: &str) -> String {
        let found = Vec::from_iter(self.not_run.borrow_mut().extract_if(.., |block| block.contains(words)));
        let [block] = found.try_into().unwrap_or_else(|found| panic!("the blocks with {words:?} are {found:?}"));
        block
    }

    fn shell(&self, script: &str) -> Result<String, String> {
        let (folder, bin, chart) = (self.folder.display(), braid_dir().display(), Current.chart());
        let script = format!("cd {folder}; PATH={bin}:$PATH RELEASE={RELEASE} CHART={}\n{script}", chart.display());
        try_run(&mut self.cluster.fabric_command(&["timeout", "700", "bash", "-euo", "pipefail", "-c", &script]), "")
    }
}
