//! The CNI verbs across all of a sandbox's networks. Everything here blocks.

mod add;
mod check_gc_status;
mod cluster_routes;
mod del;
mod external;
mod hot_plug;
mod live_migration;
pub(crate) mod node_access;
pub(crate) mod repair;
pub(crate) mod sweep;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use braid_cluster::{EventKind, NetworkStatus};
use braid_cni::exec::Executor;
use braid_cni::runtime::{Attachment, Runtime};
use braid_cni::{Call, CniResult, Code, Error, Result, Verb, Version};
use braid_host::lock::Lock;
use braid_host::root::{self, HostRoot};
use braid_host::sandbox::SandboxIdentity;
use braid_netlink::{Namespace, Netlink};

use crate::api::{Api, Importance};
use crate::catalog::{Catalog, Definition, Definitions, RequestedBy};
use crate::deadline::Deadline;
use crate::delegate::{Delegate, Origin};
use crate::device::{self, Claims, KubeletDevices, PodDevices};
use crate::pod::PodId;
use crate::search_paths::SearchPaths;
use crate::settings::Settings;
use crate::status;
use crate::store::Store;

/// Set in every delegate's environment, so that a copy of Multus under any name refuses to be one.
pub(crate) const DELEGATED: &str = "BRAID_MULTUS_DELEGATE";

pub(crate) struct Engine<'a> {
    settings: &'a Settings,
    host: &'a HostRoot,
    api: Option<&'a Api>,
    store: Store,
    runtime: Runtime,
    deadline: Deadline,
    /// Set once nobody is waiting for the answer.
    pub(crate) cancelled: Option<&'a AtomicBool>,
    /// Whether an ADD starts each plugin one turn early. Beside other calls, that would cost memory and save no time.
    pub(crate) preloads_plugins: bool,
}

impl<'a> Engine<'a> {
    /// For one call, or one job of the daemon's. Plugins run in `host`, and are looked for in `binDir` first.
    pub(crate) fn new(
        settings: &'a Settings,
        host: &'a HostRoot,
        api: Option<&'a Api>,
        paths: &SearchPaths,
        deadline: Deadline,
    ) -> Self {
        let store = Store::at(host.locate(&settings.cni_dir));
        let others = paths.cni_path.iter().filter(|dir| **dir != settings.bin_dir);
        let path = paths.path.iter().map(|path| ("PATH".into(), path.into()));
        let executor = Executor {
            path: std::iter::once(&settings.bin_dir).chain(others).cloned().collect(),
            chroot: (*host != HostRoot::default()).then(|| host.prefix().to_owned()),
            timeout: Some(settings.plugin_timeout()),
            deadline: Some(deadline.instant()),
            environment: path.chain([(DELEGATED.into(), "1".into())]).collect(),
        };
        let on_stderr = |plugin: &str, text: &str| tracing::debug!(plugin, stderr = text.trim_end());
        let runtime = Runtime { executor, cache: store.results(), on_stderr };
        Self { settings, host, api, store, runtime, deadline, cancelled: None, preloads_plugins: false }
    }

    /// Answers a call from the runtime. Only ADD has a result.
    pub(crate) fn serve(&self, call: &Call) -> Result<Option<CniResult>> {
        with_call_span(call, || match call.verb {
            Verb::Add => self.add(call).map(Some),
            Verb::Del => self.del(call).map(|()| None),
            Verb::Check => self.check(call).map(|()| None),
            Verb::Gc => self.gc(call).map(|()| None),
            Verb::Status => self.status().map(|()| None),
        })
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn catalog(&self) -> Catalog<'_> {
        Catalog { settings: self.settings, host: self.host, definitions: self.api.map(|_| self as &dyn Definitions) }
    }

    /// Fails while the primary has not made its readiness file.
    pub(crate) fn readiness(&self) -> Result<()> {
        match &self.settings.readiness_file {
            Some(file) if !self.catalog().locate(file).exists() => {
                let file = root::display(file);
                Err(Error::new(Code::TRY_AGAIN, format!("the primary CNI is not ready: {file} does not exist yet")))
            }
            _ => Ok(()),
        }
    }

    /// Whether the namespace at the host's path `netns` still exists.
    pub(crate) fn is_alive(&self, netns: &str) -> bool {
        !netns.is_empty() && Namespace::find(self.host.locate(Path::new(netns))).is_ok_and(|found| found.is_some())
    }

    fn lock(&self, container_id: &str) -> Result<Lock> {
        self.store.lock(container_id, self.deadline.time_left())
    }

    /// For a request without which the call fails.
    fn required(&self) -> Importance {
        Importance::Required(self.deadline)
    }

    /// What lets the sweep tell that the sandbox is gone.
    fn identity_of(&self, netns: &str) -> Option<SandboxIdentity> {
        let captured = SandboxIdentity::capture(self.host, Path::new(netns));
        captured.inspect_err(|error| tracing::debug!("only the runtime can delete this sandbox: {error}")).ok()
    }

    fn open_netns(&self, netns: &str) -> Result<Netlink> {
        let opened = Namespace::open(self.host.locate(Path::new(netns))).and_then(|pod| pod.netlink());
        opened.map_err(|error| Error::new(Code::INVALID_NETNS, error))
    }

    /// `object` is the sandbox's pod on the API server. A static pod has another UID there, if it is there at all.
    fn devices<'b>(&'b self, sandbox: &'b Attachment, object: Option<&'b PodId>, has_claims: bool) -> PodDevices<'b> {
        let ask_kubelet = move || match self.api.zip(PodId::from_args(&sandbox.args)) {
            Some((api, pod)) => api.kubelet_devices(self.host, &pod, self.deadline),
            None => Ok(KubeletDevices::default()),
        };
        let read_claims = move || match self.api.zip(object) {
            Some((api, pod)) => device::read_claims(api, pod, self.deadline),
            None => Ok(Claims::default()),
        };
        PodDevices::new(has_claims, ask_kubelet, read_claims)
    }

    fn result_of(&self, delegate: &Delegate) -> Option<CniResult> {
        self.runtime.cache.get(&delegate.network.name, &delegate.attachment).map(|cached| cached.result)
    }

    fn status_entries(&self, delegate: &Delegate, result: &CniResult) -> Vec<NetworkStatus> {
        let primary = delegate.origin == Origin::Primary;
        status::entries(&delegate.name, primary, result, device::read_info(self.host, delegate))
    }

    fn normal_event(&self, pod: Option<&PodId>, reason: &'static str, message: String) {
        if let Some((api, pod)) = self.api.zip(pod) {
            api.event(pod, EventKind::Normal, reason, message);
        }
    }

    fn warning_event(&self, pod: Option<&PodId>, reason: &'static str, error: &Error) {
        if let Some((api, pod)) = self.api.zip(pod) {
            // As short as the runtime would be told it.
            let message = error.to_json(Version::LATEST)["msg"].as_str().unwrap_or_default().to_owned();
            api.event(pod, EventKind::Warning, reason, message);
        }
    }
}

impl Definitions for Engine<'_> {
    fn definition(&self, namespace: &str, name: &str, requested_by: RequestedBy) -> Result<Option<Definition>> {
        self.api.map_or(Ok(None), |api| api.definition(namespace, name, requested_by, self.required()))
    }
}

fn with_call_span<T>(call: &Call, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let pod = PodId::of_call(call).map(tracing::field::display);
    // At this level the fields accompany errors too.
    let _span = tracing::error_span!("call", verb = %call.verb, pod, sandbox = call.container_id).entered();
    work().inspect_err(|error| tracing::error!(code = error.code.0, "{error}"))
}
