//! Limits on what the authors of pods and networks can make a node parse and copy.
//!
//! They apply to new attachments. What is already on the node's disk is always read.

use braid_cni::{Error, Result, json};
use serde::Serialize;
use serde_json::Value;

/// A parsed value takes up to a hundred times the room of its text, so a limit on bytes alone does not bound memory.
const MAX_VALUES: usize = 10_000;

/// Parses a pod's annotation or a network's config. `what` names it in the error.
pub(crate) fn parse(text: &str, what: &str) -> Result<Value> {
    json::parse_limited(text.as_bytes(), what, MAX_VALUES)
}

/// Refuses more bytes than a sandbox's record may have.
pub(crate) fn check_bytes(bytes: usize) -> Result<()> {
    if bytes > json::MAX_INPUT {
        return Err(Error::config("the configs of the pod's networks add up to more than the limit of 4 MiB"));
    }
    Ok(())
}

/// The running total of one pod's networks.
#[derive(Default)]
pub(crate) struct Size {
    bytes: usize,
    values: usize,
}

impl Size {
    pub(crate) fn add(&mut self, part: &impl Serialize, copies: usize) -> Result<()> {
        let text = serde_json::to_vec(part).map_err(Error::other)?;
        self.bytes += text.len() * copies;
        self.values += json::count_values(&text) * copies;
        if self.values > MAX_VALUES {
            let message = format!(
                "the configs and cni-args of the pod's networks add up to more than the limit of {MAX_VALUES} JSON values"
            );
            return Err(Error::config(message));
        }
        check_bytes(self.bytes)
    }

    /// For what comes from the runtime, such as host ports, of which a pod may have thousands.
    pub(crate) fn add_bytes_of(&mut self, part: &impl Serialize) -> Result<()> {
        self.bytes += serde_json::to_vec(part).map_err(Error::other)?.len();
        check_bytes(self.bytes)
    }
}
