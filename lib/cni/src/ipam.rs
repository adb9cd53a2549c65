//! Delegation to the IPAM plugin that a config names.

use std::ffi::OsString;

use serde::Deserialize;

use crate::exec::{Executor, Invocation};
use crate::{Call, CniResult, Code, Error, Result, Verb, json};

/// Set for the IPAM plugin, so that one which is itself a delegating plugin cannot fork for ever.
const DELEGATED: &str = "BRAID_IPAM_DELEGATED";

/// The IPAM plugin of one call.
#[derive(Debug)]
pub struct Ipam<'a> {
    call: &'a Call,
    kind: String,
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
        Ok(section.map(|section| Self { call, kind: section.r#type }).filter(|ipam| !ipam.kind.is_empty()))
    }

    /// The value of `ipam.type`.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Whether the plugin is on `CNI_PATH`; the error says where it was sought.
    pub fn verify(&self) -> Result<()> {
        self.refuse_nesting()?;
        self.executor().find(&self.kind).map(drop)
    }

    /// Asks for addresses.
    pub fn add(&self) -> Result<CniResult> {
        crate::exec::parse_result(&self.kind, &self.invoke(Verb::Add)?, self.call.version)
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
        let Call { container_id, netns, ifname, raw_args, stdin, .. } = self.call;
        let invocation = Invocation { verb, container_id, netns, ifname, args: raw_args, config: stdin };
        let executor = Executor { environment: vec![(DELEGATED.into(), OsString::from("1"))], ..self.executor() };
        let output = executor.run(&self.kind, &invocation)?;
        if !output.stderr.is_empty() {
            crate::plugin::tell(output.stderr.trim_end());
        }
        Ok(output.stdout)
    }
}
