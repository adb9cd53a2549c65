//! Watching the parents of pods' interfaces: deciding when a sandbox is visited, and telling of what is broken.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use braid_cluster::{BROKEN_INTERFACES, EventKind, Pod};
use braid_cni::{Error, Result, Verb, Version};
use braid_netlink::{LinkEvent, LinkMonitor, Netlink};

use super::Daemon;
use crate::deadline::Deadline;
use crate::engine::repair::{Faults, INTERFACE_BROKEN, is_master_up};
use crate::parent::{ParentIndex, ParentRecord};
use crate::pod::PodId;
use crate::store::Store;

/// An IPv6 address takes up to 2 s of waiting, so a full node needs this many at once to be done in 20 s.
const MAX_VISITS: usize = 32;
/// A DEL of the sandbox waits for its repair.
const VISIT_TIMEOUT: Duration = Duration::from_secs(30);
/// Between two looks at the links, however many events come.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// How long a look may be put off while links only come and change.
const GATHER_CHANGES: Duration = Duration::from_secs(1);
/// Between two looks while no event comes and no visit is due.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const ANNOTATE_INTERVAL: Duration = Duration::from_secs(1);

struct Repairer {
    daemon: Arc<Daemon>,
    enabled: bool,
    /// By container id. A sandbox is listed only while it is broken or needs a visit.
    sandboxes: Mutex<BTreeMap<String, Sandbox>>,
}

#[derive(Default)]
struct Sandbox {
    /// For each interface whose parent is gone, whether its master is ready again. Any change calls for a visit.
    orphans: BTreeMap<String, bool>,
    due: Option<Instant>,
    backoff: Duration,
    visiting: bool,
    /// `None` until a visit has told.
    faults: Option<Faults>,
}

pub(super) fn start(daemon: &Arc<Daemon>, enabled: bool) -> std::io::Result<()> {
    let repairer = Arc::new(Repairer { daemon: Arc::clone(daemon), enabled, sandboxes: Mutex::default() });
    if enabled {
        super::node_access::start(daemon)?;
    }
    std::thread::Builder::new().name("repair".into()).spawn(move || repairer.run()).map(drop)
}

impl Repairer {
    fn run(self: Arc<Self>) {
        let monitor = LinkMonitor::open().inspect_err(|error| tracing::warn!("{error}; parent links are polled")).ok();
        // Anything may have happened while no daemon ran, and records of other releases have no parents yet.
        self.visit_all().unwrap_or_else(|error| tracing::warn!("{error}"));
        let annotating = Arc::clone(&self);
        if let Err(error) = std::thread::Builder::new().name("annotate".into()).spawn(move || annotating.annotate()) {
            tracing::error!("broken interfaces will not be listed on their pods: {error}");
        }
        let (mut events, mut parents) = (vec![LinkEvent::Overflow], ParentIndex::default());
        loop {
            self.schedule(&mut parents, &events).unwrap_or_else(|error| tracing::warn!("{error}"));
            let pause = self.start_visits();
            std::thread::sleep(SHORTEST_PAUSE);
            events = monitor.as_ref().and_then(|monitor| self.next_events(monitor, pause).ok()).unwrap_or_else(|| {
                std::thread::sleep(pause);
                Vec::new()
            });
        }
    }

    /// Every ADD changes links, and a look costs time for each pod. So while nothing is broken, changes are gathered.
    fn next_events(&self, monitor: &LinkMonitor, pause: Duration) -> Result<Vec<LinkEvent>> {
        let (mut events, until) = (monitor.wait(pause)?, Instant::now() + GATHER_CHANGES);
        let can_wait = |events: &[LinkEvent]| {
            !events.is_empty()
                && events.iter().all(|event| matches!(event, LinkEvent::Changed { .. }))
                && self.sandboxes().is_empty()
        };
        while Instant::now() < until && can_wait(&events) {
            std::thread::sleep(SHORTEST_PAUSE);
            events.extend(monitor.wait(Duration::ZERO)?);
        }
        Ok(events)
    }

    fn visit_all(&self) -> Result<()> {
        let due = || Sandbox { due: Some(Instant::now()), ..Sandbox::default() };
        let recorded = self.store().sandboxes()?;
        self.sandboxes().extend(recorded.into_iter().map(|container_id| (container_id, due())));
        Ok(())
    }

    /// Makes a visit due for each sandbox that `events` may concern, or whose parents have gone or returned.
    fn schedule(&self, parents: &mut ParentIndex, events: &[LinkEvent]) -> Result<()> {
        parents.refresh(&self.store().results())?;
        let node = Netlink::open()?;
        // Most pods share a few parents.
        let (mut names, mut masters) = (HashMap::new(), HashMap::new());
        let (mut orphans, mut affected) = (HashMap::<_, BTreeMap<_, _>>::new(), Vec::new());
        for parent in parents.records() {
            let ParentRecord { container_id, ifname, parent_index, master, .. } = parent;
            let name = names.entry(*parent_index).or_insert_with(|| {
                node.link_by_index(*parent_index).map(|link| link.map(|link| link.name)).map_err(Error::from)
            });
            let name = name.clone()?;
            if parent.is_broken() || name.is_none() {
                let is_ready = masters.entry(master).or_insert_with(|| is_master_up(&node, parent)).clone()?;
                orphans.entry(container_id).or_default().insert(ifname.clone(), is_ready);
            }
            let is_renamed = |event: &LinkEvent| {
                let is_parent = matches!(event, LinkEvent::Changed { link, .. } if Some(&link.name) == name.as_ref());
                is_parent && name.as_ref() != Some(master)
            };
            if !parent.is_broken() && events.iter().any(|event| parent.is_affected_by(event) || is_renamed(event)) {
                affected.push(container_id);
            }
        }
        let mut sandboxes = self.sandboxes();
        for container_id in affected {
            sandboxes.entry(container_id.clone()).or_default().due = Some(Instant::now());
        }
        for container_id in orphans.keys() {
            sandboxes.entry((*container_id).clone()).or_default();
        }
        sandboxes.retain(|container_id, sandbox| {
            sandbox.set_orphans(orphans.remove(container_id).unwrap_or_default());
            sandbox.visiting || sandbox.due.is_some() || !sandbox.orphans.is_empty()
        });
        self.count_faults(&sandboxes);
        Ok(())
    }

    /// Starts the visits that are due, each on a thread of its own, and gives the time until there may be more to do.
    fn start_visits(self: &Arc<Self>) -> Duration {
        let limit =
            self.daemon.config.concurrency_limit().map_or(MAX_VISITS, |limit| MAX_VISITS.min(limit.get().into()));
        let (mut sandboxes, now) = (self.sandboxes(), Instant::now());
        let free = limit.saturating_sub(sandboxes.values().filter(|sandbox| sandbox.visiting).count());
        let is_due = |sandbox: &Sandbox| !sandbox.visiting && sandbox.due.is_some_and(|due| due <= now);
        let mut due: Vec<_> = sandboxes.iter_mut().filter(|(_, sandbox)| is_due(sandbox)).collect();
        // Those that keep failing may also hang, so they go last.
        due.sort_by_key(|(_, sandbox)| sandbox.backoff);
        for (container_id, sandbox) in due.into_iter().take(free) {
            let ready: Vec<_> =
                sandbox.orphans.iter().filter(|(_, is_ready)| **is_ready).map(|(name, _)| name.clone()).collect();
            let (repairer, container_id) = (Arc::clone(self), container_id.clone());
            match std::thread::Builder::new().name("repair".into()).spawn(move || repairer.visit(&container_id, &ready))
            {
                Ok(_) => (sandbox.visiting, sandbox.due) = (true, None),
                Err(error) => tracing::warn!("cannot start a repair: {error}"),
            }
        }
        let pause = |sandbox: &Sandbox| match sandbox.visiting {
            true => Some(Duration::ZERO),
            false => sandbox.due.map(|due| due.saturating_duration_since(now)),
        };
        sandboxes.values().filter_map(pause).fold(LONGEST_PAUSE, Duration::min)
    }

    fn visit(&self, container_id: &str, ready: &[String]) {
        let settings = self.daemon.settings();
        let engine = self.daemon.engine(&settings, Deadline::of(Verb::Add, &settings).within(Some(VISIT_TIMEOUT)));
        let earlier = self.sandboxes().get(container_id).and_then(|each| each.faults.clone()).unwrap_or_default();
        let outcome = engine
            .repair(container_id, self.enabled.then_some(ready), &earlier, |faults| self.report(container_id, faults));
        let outcome = outcome.inspect_err(|error| tracing::debug!(sandbox = container_id, "repair must wait: {error}"));
        self.daemon.metrics.repaired_interfaces.inc_by(outcome.as_ref().map_or(0, |outcome| outcome.repaired));
        let mut sandboxes = self.sandboxes();
        let sandbox = sandboxes.entry(container_id.to_owned()).or_default();
        sandbox.visiting = false;
        if outcome.is_ok_and(|outcome| !outcome.failed) {
            sandbox.backoff = Duration::ZERO;
        } else {
            sandbox.backoff = (sandbox.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
            sandbox.due = sandbox.due.or(Some(Instant::now() + sandbox.backoff));
        }
    }

    /// Takes in a visit's findings, and gives the pod a Warning for each cause that is new.
    fn report(&self, container_id: &str, faults: &Faults) {
        let mut sandboxes = self.sandboxes();
        let sandbox = sandboxes.entry(container_id.to_owned()).or_default();
        let mut faults = faults.clone();
        for (ifname, cause) in &mut faults.causes {
            *cause = shortened(cause);
            let earlier = sandbox.faults.as_ref().and_then(|earlier| earlier.causes.get(ifname));
            if earlier != Some(cause) {
                tracing::warn!("{cause}");
                if let Some(pod) = &faults.pod {
                    self.daemon.api.event(pod, EventKind::Warning, INTERFACE_BROKEN, cause.clone());
                }
            }
        }
        sandbox.faults = Some(faults);
        self.count_faults(&sandboxes);
    }

    fn count_faults(&self, sandboxes: &BTreeMap<String, Sandbox>) {
        let count: usize = sandboxes.values().flat_map(|each| &each.faults).map(|faults| faults.causes.len()).sum();
        self.daemon.metrics.broken_interfaces.set(count.try_into().unwrap_or(i64::MAX));
    }

    /// Keeps each pod's annotation true. It has its own thread, so that no repair waits for the API server.
    fn annotate(&self) {
        // The UIDs of the pods whose annotation is this process's own work.
        let mut annotated = HashSet::new();
        loop {
            std::thread::sleep(ANNOTATE_INTERVAL);
            let pods = self.daemon.api.pods.all();
            annotated.retain(|uid| pods.iter().any(|pod| pod.uid() == uid));
            for pod in pods {
                let (wanted, is_complete) = self.causes_for(&pod);
                if wanted.is_some() {
                    annotated.insert(pod.uid().to_owned());
                }
                // What an earlier daemon wrote stands until every sandbox has been visited.
                let is_known = is_complete || annotated.contains(pod.uid());
                if is_known
                    && pod.broken_interfaces_annotation() != wanted.as_deref()
                    && let Err(error) =
                        self.daemon.api.annotate(&PodId::of_pod(&pod), BROKEN_INTERFACES, wanted.as_deref())
                {
                    tracing::warn!("{error}");
                    std::thread::sleep(ANNOTATE_INTERVAL);
                }
            }
        }
    }

    /// The text of the pod's annotation, and whether no sandbox is still waiting for its first visit.
    fn causes_for(&self, pod: &Pod) -> (Option<String>, bool) {
        let sandboxes = self.sandboxes();
        let mut broken = sandboxes.values().flat_map(|each| &each.faults).filter(|faults| !faults.causes.is_empty());
        let own = broken.find(|faults| faults.pod.as_ref().is_some_and(|owner| owner.matches(pod)));
        (
            own.map(|faults| serde_json::json!(faults.causes).to_string()),
            sandboxes.values().all(|each| each.faults.is_some()),
        )
    }

    fn store(&self) -> Store {
        Store::at(self.daemon.host.locate(&self.daemon.settings().cni_dir))
    }

    fn sandboxes(&self) -> MutexGuard<'_, BTreeMap<String, Sandbox>> {
        self.sandboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sandbox {
    fn set_orphans(&mut self, orphans: BTreeMap<String, bool>) {
        if orphans == self.orphans {
            return;
        }
        // An interface that was repaired, unplugged or deleted needs no visit to be struck off.
        if orphans.iter().any(|(ifname, is_ready)| self.orphans.get(ifname) != Some(is_ready)) {
            self.due = Some(Instant::now());
        }
        if let Some(faults) = &mut self.faults {
            faults.causes.retain(|ifname, _| orphans.contains_key(ifname));
        }
        self.orphans = orphans;
    }
}

/// As short as the runtime would be told it: a plugin's error may be of any length.
fn shortened(cause: &str) -> String {
    Error::other(cause).to_json(Version::LATEST)["msg"].as_str().unwrap_or_default().to_owned()
}
