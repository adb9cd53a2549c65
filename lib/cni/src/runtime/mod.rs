//! The runtime's side of the contract: running a network's plugins in order, and remembering the result.

mod cache;
mod network;
mod preload;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde_json::{Value, json};

pub use cache::{Cache, Cached};
pub use network::{Network, PluginConfig};
pub use preload::Preloader;

use crate::exec::{self, BUSY_RETRY_TIMEOUT, Executor, Invocation, Output, Started};
use crate::json::{self, Object};
use crate::{Args, AttachmentId, CniResult, Code, Error, Failures, Result, Verb, Version, names};

/// The specification's key for GC's list, and the one that it was first published with.
pub(crate) const VALID_ATTACHMENTS: [&str; 2] = ["cni.dev/valid-attachments", "cni.dev/attachments"];

/// One interface of one container.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attachment {
    pub container_id: String,
    /// The namespace's path, or empty on a DEL if it is gone.
    pub netns: String,
    pub ifname: String,
    pub args: Args,
    /// What is on offer as `runtimeConfig`. Each plugin gets the keys that its `capabilities` name.
    pub capability_args: Object,
}

impl Attachment {
    fn check_names(&self) -> Result<()> {
        names::check_container_id(&self.container_id)?;
        names::check_interface(&self.ifname)
    }
}

/// Runs networks.
#[derive(Debug, Clone)]
pub struct Runtime {
    pub executor: Executor,
    pub cache: Cache,
    /// Told the type and the stderr of each plugin that succeeds and writes there.
    pub on_stderr: fn(&str, &str),
}

impl Runtime {
    /// Checks that every plugin of the network is installed.
    pub fn verify(&self, network: &Network) -> Result<()> {
        network.plugins.iter().try_for_each(|plugin| self.executor.find(&plugin.kind).map(drop))
    }

    /// Runs ADD along the list and caches the result. After a failure the caller must run [`Runtime::del`].
    pub fn add(&self, network: &Network, attachment: &Attachment) -> Result<CniResult> {
        self.add_counting(network, attachment, &mut Preloader::default(), &mut 0)
    }

    /// Like [`Runtime::add`], and counts the plugins that succeed, so that the caller knows which of them failed.
    pub fn add_counting(
        &self,
        network: &Network,
        attachment: &Attachment,
        preloader: &mut Preloader,
        succeeded: &mut usize,
    ) -> Result<CniResult> {
        attachment.check_names()?;
        self.verify(network)?;
        let mut result = None;
        for plugin in &network.plugins {
            let config = config_for(network, plugin, attachment, previous(network, result.as_ref())?);
            let preloaded = preloader.take(&plugin.kind, attachment);
            let started =
                preloaded.map_or_else(|| self.start(Verb::Add, &plugin.kind, attachment, BUSY_RETRY_TIMEOUT), Ok)?;
            let output = started.finish(config.as_bytes(), || preloader.start_next(self))?;
            let stdout = self.stdout_of(plugin, output);
            *succeeded += 1;
            result = Some(exec::parse_result(&plugin.kind, &stdout, network.version)?);
        }
        let result = result.unwrap_or_default();
        self.cache.put(network, attachment, &result)?;
        Ok(result)
    }

    /// Runs DEL in reverse, past any failure. The cached result goes only when all succeeded.
    pub fn del(&self, network: &Network, attachment: &Attachment) -> Result<()> {
        attachment.check_names()?;
        let cached = self.cache.get(&network.name, attachment).map(|cached| cached.result);
        let extra = previous(network, cached.as_ref().filter(|_| network.version >= Version::V0_4_0))?;
        let mut failures = Failures::default();
        for plugin in network.plugins.iter().rev() {
            // A missing plugin with no finished ADD is why that ADD failed, and must not also strand the pod.
            if cached.is_some() || self.executor.find(&plugin.kind).is_ok() {
                failures.note(self.invoke(Verb::Del, network, plugin, attachment, extra.clone()));
            }
        }
        failures.finish()?;
        self.cache.remove(&network.name, attachment)
    }

    /// Runs CHECK along the list, unless the network is too old for it or has turned it off.
    pub fn check(&self, network: &Network, attachment: &Attachment) -> Result<()> {
        if network.disable_check || network.version < Verb::Check.since() {
            return Ok(());
        }
        let cached = self.cache.get(&network.name, attachment).ok_or_else(|| {
            let message = format!("no ADD of {} on network {} is on record", attachment.ifname, network.name);
            Error::new(Code::UNKNOWN_CONTAINER, message)
        })?;
        let extra = previous(network, Some(&cached.result))?;
        let check = |plugin| self.invoke(Verb::Check, network, plugin, attachment, extra.clone()).map(drop);
        network.plugins.iter().try_for_each(check)
    }

    /// Deletes the network's cached attachments that are not `valid`, then has each plugin collect its own.
    pub fn gc(&self, network: &Network, valid: &[AttachmentId]) -> Result<()> {
        if network.disable_gc {
            return Ok(());
        }
        let mut failures = Failures::default();
        for Cached { network: added, attachment, .. } in self.cache.list(None)? {
            let kept =
                valid.iter().any(|id| id.container_id == attachment.container_id && id.ifname == attachment.ifname);
            if added.name == network.name && !kept {
                failures.note(self.del(&added, &attachment));
            }
        }
        if network.version >= Verb::Gc.since() {
            let extra: Vec<_> = VALID_ATTACHMENTS.into_iter().map(|key| (key, json!(valid))).collect();
            for plugin in &network.plugins {
                failures.note(self.invoke(Verb::Gc, network, plugin, &Attachment::default(), extra.clone()));
            }
        }
        failures.finish()
    }

    /// Asks each plugin whether it is ready, unless the network is too old for that.
    pub fn status(&self, network: &Network) -> Result<()> {
        if network.version < Verb::Status.since() {
            return Ok(());
        }
        let ask = |plugin| self.invoke(Verb::Status, network, plugin, &Attachment::default(), Vec::new()).map(drop);
        network.plugins.iter().try_for_each(ask)
    }

    /// Runs ADD, DEL or CHECK on one plugin with `result` as its `prevResult`, and leaves the cache alone. Only ADD
    /// gives a result.
    pub fn run_plugin(
        &self,
        verb: Verb,
        network: &Network,
        plugin: &PluginConfig,
        attachment: &Attachment,
        result: Option<&CniResult>,
    ) -> Result<Option<CniResult>> {
        let stdout = self.invoke(verb, network, plugin, attachment, previous(network, result)?)?;
        (verb == Verb::Add).then(|| exec::parse_result(&plugin.kind, &stdout, network.version)).transpose()
    }

    fn invoke(
        &self,
        verb: Verb,
        network: &Network,
        plugin: &PluginConfig,
        attachment: &Attachment,
        extra: Vec<(&str, Value)>,
    ) -> Result<Vec<u8>> {
        let config = config_for(network, plugin, attachment, extra);
        let output =
            self.start(verb, &plugin.kind, attachment, BUSY_RETRY_TIMEOUT)?.finish(config.as_bytes(), || {})?;
        Ok(self.stdout_of(plugin, output))
    }

    fn start(&self, verb: Verb, kind: &str, attachment: &Attachment, retry_busy_for: Duration) -> Result<Started> {
        let Attachment { container_id, netns, ifname, args, .. } = attachment;
        self.executor.start(
            kind,
            &Invocation { verb, container_id, netns, ifname, args: &args.to_string() },
            retry_busy_for,
        )
    }

    /// Passes the plugin's log on.
    fn stdout_of(&self, plugin: &PluginConfig, output: Output) -> Vec<u8> {
        if !output.stderr.is_empty() {
            (self.on_stderr)(&plugin.kind, &output.stderr);
        }
        output.stdout
    }
}

fn config_for(network: &Network, plugin: &PluginConfig, attachment: &Attachment, extra: Vec<(&str, Value)>) -> String {
    let mut input = network.input_for(plugin, &attachment.capability_args);
    for (key, value) in extra {
        json::set(&mut input, key, value);
    }
    Value::from(input).to_string()
}

/// The key `prevResult`, if there is a result.
fn previous(network: &Network, result: Option<&CniResult>) -> Result<Vec<(&'static str, Value)>> {
    let shape = |result: &CniResult| result.to_json(network.version.max(cache::oldest_version_for(result)));
    result.into_iter().map(|result| Ok(("prevResult", shape(result)?))).collect()
}
