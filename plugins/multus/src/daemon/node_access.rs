//! Looks in turn at each attachment with `nodeAccess`. It polls, since a link event tells of neither addresses, routes
//! nor neighbour entries, and listening inside a pod would keep its namespace alive.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use braid_cni::{Failures, Result, Verb};
use braid_netlink::Netlink;

use super::Daemon;
use crate::deadline::Deadline;
use crate::engine::node_access::Watched;
use crate::parent::ParentIndex;
use crate::store::Store;

const INTERVAL: Duration = Duration::from_secs(3);
/// A DEL of the sandbox waits for its plugin.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Watcher {
    parents: ParentIndex,
    /// By container id and link index, so that a link that is made again starts afresh.
    watched: HashMap<(String, u32), Watched>,
}

pub(super) fn start(daemon: &Arc<Daemon>) -> std::io::Result<()> {
    let (daemon, mut watcher) = (Arc::clone(daemon), Watcher::default());
    let run = move || {
        loop {
            std::thread::sleep(INTERVAL);
            watcher.look(&daemon).unwrap_or_else(|error| tracing::warn!("cannot look after nodeAccess: {error}"));
        }
    };
    std::thread::Builder::new().name("node-access".into()).spawn(run).map(drop)
}

impl Watcher {
    fn look(&mut self, daemon: &Daemon) -> Result<()> {
        let settings = daemon.settings();
        self.parents.refresh(&Store::at(daemon.host.locate(&settings.cni_dir)).results())?;
        let node = Netlink::open()?;
        let (mut earlier, mut failures) = (std::mem::take(&mut self.watched), Failures::default());
        for parent in self.parents.records().filter(|parent| parent.node_access) {
            let key = (parent.container_id.clone(), parent.index);
            let mut watched = earlier.remove(&key).unwrap_or_default();
            let engine = daemon.engine(&settings, Deadline::of(Verb::Check, &settings).within(Some(PLUGIN_TIMEOUT)));
            failures.note(engine.keep_node_access(&node, parent, &mut watched));
            self.watched.insert(key, watched);
        }
        failures.finish()
    }
}
