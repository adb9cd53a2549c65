//! The three CNI plugins in this executable.

use braid_cluster::Credentials;
use braid_cni::json::Object;
use braid_cni::{Call, CniResult, Error, Plugin, Result, Version};
use braid_host::root::HostRoot;

use crate::api::Api;
use crate::deadline::Deadline;
use crate::engine::{self, Engine};
use crate::logging::LogKeys;
use crate::search_paths::SearchPaths;
use crate::settings::Settings;
use crate::thin_sweep;

/// Hands calls to the daemon.
pub(crate) const SHIM: FnPlugin = FnPlugin { oldest: Version::V0_1_0, serve: crate::shim::serve };
/// Does all of the work in its own process.
pub(crate) const THIN: FnPlugin = FnPlugin { oldest: Version::V0_1_0, serve: thin };
/// Heads the auxiliary chain, whose other plugins insist on a previous result.
pub(crate) const PASSTHRU: FnPlugin = FnPlugin { oldest: Version::V0_3_0, serve: |_| Ok(None) };

/// A plugin that has one function for all the verbs.
pub(crate) struct FnPlugin {
    oldest: Version,
    serve: fn(&Call) -> Result<Option<CniResult>>,
}

impl Plugin for FnPlugin {
    fn oldest_version(&self) -> Version {
        self.oldest
    }

    fn add(&self, call: &Call) -> Result<CniResult> {
        (self.serve)(call).map(Option::unwrap_or_default)
    }

    fn del(&self, call: &Call) -> Result<()> {
        (self.serve)(call).map(drop)
    }

    fn check(&self, call: &Call) -> Result<()> {
        (self.serve)(call).map(drop)
    }

    fn gc(&self, call: &Call) -> Result<()> {
        (self.serve)(call).map(drop)
    }

    fn status(&self, call: &Call) -> Result<()> {
        (self.serve)(call).map(drop)
    }
}

/// Starts logging as the config asks, and reads the rest of it.
pub(crate) fn prepare(call: &Call, log_to_stderr: bool) -> Result<Settings> {
    if std::env::var_os(engine::DELEGATED).is_some() {
        return Err(Error::config(format!("Multus cannot delegate to itself, as network {} asks", call.network)));
    }
    braid_service::log::init(&LogKeys::new(&call.config)?.options("panic", log_to_stderr, &HostRoot::default()));
    Settings::new(&call.config, &Object::new())
}

fn thin(call: &Call) -> Result<Option<CniResult>> {
    let (settings, host) = (prepare(call, true)?, HostRoot::default());
    let (paths, deadline) = (SearchPaths::inherited(call), Deadline::of(call.verb, &settings));
    let serve = move |call: &Call, api: Option<&Api>, settings: &Settings| {
        let engine = Engine::new(settings, &host, api, &paths, deadline);
        let answer = engine.serve(call);
        thin_sweep::start_if_needed(&engine, call, answer.is_err());
        answer
    };
    let in_pod = Api::is_in_pod().then_some(Credentials::InCluster);
    let Some(credentials) = settings.kubeconfig.clone().map(Credentials::Kubeconfig).or(in_pod) else {
        return serve(call, None, &settings);
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::other)?;
    let call = call.clone();
    let answer = runtime.block_on(async move {
        // Credentials that cannot be loaded fail only the calls that turn out to need them.
        let api = Api::new(braid_cluster::connect(credentials).await, None);
        let work = move || (serve(&call, Some(&api), &settings), api);
        let (answer, api) = tokio::task::spawn_blocking(work).await.map_err(Error::other)?;
        api.flush_events().await;
        answer
    });
    // A name look-up that was given up on must not hold back the answer.
    runtime.shutdown_background();
    answer
}
