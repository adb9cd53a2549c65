//! Delegation to the IPAM plugin that a config names.

use std::ffi::OsString;

use braid_host::install;
use serde::Deserialize;

use crate::exec::{self, Executor, Invocation, Started};
use crate::{Call, CniResult, Code, Error, Plugin, Result, Verb, json};

/// Set for the IPAM plugin, so that one which is itself a delegating plugin cannot fork for ever.
const DELEGATED: &str = "BRAID_IPAM_DELEGATED";

/// The IPAM plugin of one call.
pub struct Ipam<'a> {
    call: &'a Call,
    kind: String,
    /// What is called in place of a process.
    built_in: Option<&'a dyn Plugin>,
}

impl<'a> Ipam<'a> {
    /// The plugin in `ipam.type`, or `None` if the config names none.
    pub fn of(call: &'a Call) -> Result<Option<Self>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Section {
            r#type: String,
        }
        let section: Option<Section> = call.member("ipam").map(|ipam| json::decode_at(ipam, "ipam")).transpose()?;
        Ok(section
            .map(|section| Self { call, kind: section.r#type, built_in: None })
            .filter(|ipam| !ipam.kind.is_empty()))
    }

    /// Saves a process if the plugin is one of this executable's `plugins`, and its file would run this executable.
    #[must_use]
    pub fn preferring(self, plugins: &[(&str, &'a dyn Plugin)]) -> Self {
        let is_installed = || self.executor().find(&self.kind).is_ok_and(|file| install::runs_own_executable(&file));
        let built_in = plugins.iter().find(|(name, _)| *name == self.kind && is_installed()).map(|(_, plugin)| *plugin);
        Self { built_in, ..self }
    }

    /// The value of `ipam.type`.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Gets ready to ask for addresses, or says why the plugin cannot run. A well-known plugin starts now, so that it
    /// loads while the caller makes the link.
    pub fn prepare_add(&'a self) -> Result<PreparedAdd<'a>> {
        self.refuse_nesting()?;
        let started = match self.built_in {
            Some(_) => None,
            None if exec::waits_for_config(&self.kind) => Some(self.start(Verb::Add)?),
            None => self.executor().find(&self.kind).map(|_| None)?,
        };
        Ok(PreparedAdd { ipam: self, started })
    }

    /// Releases the addresses. It may be used during an ADD, to undo it.
    pub fn del(&self) -> Result<()> {
        self.invoke(Verb::Del).map(drop)
    }

    /// Passes on the call's own verb: CHECK, GC or STATUS.
    pub fn forward(&self) -> Result<()> {
        self.invoke(self.call.verb).map(drop)
    }

    fn executor(&self) -> Executor {
        Executor::new(self.call.path.clone())
    }

    fn refuse_nesting(&self) -> Result<()> {
        if std::env::var_os(DELEGATED).is_none() {
            return Ok(());
        }
        let message = format!("{} is not an IPAM plugin, so it cannot be ipam.type", crate::quote(&self.kind));
        Err(Error::new(Code::INVALID_CONFIG, message))
    }

    fn invoke(&self, verb: Verb) -> Result<Vec<u8>> {
        if let Err(error) = self.refuse_nesting() {
            // No ADD got past this point, so a DEL has nothing to release.
            return if verb == Verb::Del { Ok(Vec::new()) } else { Err(error) };
        }
        let Some(plugin) = self.built_in else { return self.finish(self.start(verb)?) };
        let result = crate::plugin::serve(&self.kind, plugin, Call { verb, ..self.call.clone() })?;
        Ok(result.map(|result| result.to_string().into_bytes()).unwrap_or_default())
    }

    fn start(&self, verb: Verb) -> Result<Started> {
        let Call { container_id, netns, ifname, raw_args, .. } = self.call;
        let invocation = Invocation { verb, container_id, netns, ifname, args: raw_args };
        let executor = Executor { environment: vec![(DELEGATED.into(), OsString::from("1"))], ..self.executor() };
        executor.start(&self.kind, &invocation, exec::BUSY_RETRY_TIMEOUT)
    }

    /// Gives the plugin's stdout, and passes its log on.
    fn finish(&self, started: Started) -> Result<Vec<u8>> {
        let output = started.finish(&self.call.stdin, || {})?;
        if !output.stderr.is_empty() {
            crate::plugin::tell(output.stderr.trim_end());
        }
        Ok(output.stdout)
    }
}

/// An ADD that the IPAM plugin has not been asked for yet. If this is dropped, it never is.
pub struct PreparedAdd<'a> {
    ipam: &'a Ipam<'a>,
    started: Option<Started>,
}

impl PreparedAdd<'_> {
    /// Asks for addresses. Getting none is an error.
    pub fn run(self) -> Result<CniResult> {
        let Ipam { call, kind, .. } = self.ipam;
        let stdout = self.started.map_or_else(|| self.ipam.invoke(Verb::Add), |started| self.ipam.finish(started))?;
        let result = exec::parse_result(kind, &stdout, call.version)?;
        if result.ips.is_empty() {
            return Err(Error::other(format!("IPAM plugin {} returned no address", crate::quote(kind))));
        }
        Ok(result)
    }
}
