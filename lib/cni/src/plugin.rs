//! The plugin's side of the contract: one runner for all the verbs.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use braid_host::{file, program};
use serde_json::{Value, json};

use crate::call::variable;
use crate::{Call, CniResult, Code, Error, Result, Verb, Version, json};

/// A CNI plugin.
pub trait Plugin {
    /// The oldest version whose results can carry this plugin's work.
    fn oldest_version(&self) -> Version {
        Version::V0_1_0
    }

    /// Attaches the container, or fails and leaves nothing.
    fn add(&self, call: &Call) -> Result<CniResult>;

    /// Undoes an ADD, whole or partial. It may be repeated, and whatever is missing counts as removed.
    fn del(&self, call: &Call) -> Result<()>;

    /// Verifies that what ADD made is still there.
    fn check(&self, call: &Call) -> Result<()>;

    /// Removes what this network holds for attachments other than [`Call::valid_attachments`].
    fn gc(&self, call: &Call) -> Result<()>;

    /// Says whether an ADD could succeed now.
    fn status(&self, call: &Call) -> Result<()>;
}

/// Serves the call in this process's environment and stdin, and prints the answer.
pub fn run(name: &str, plugin: &dyn Plugin) -> ExitCode {
    let versions: Vec<_> = Version::ALL.into_iter().filter(|version| *version >= plugin.oldest_version()).collect();
    if program::asked_for_version() {
        return print(program::version_line(name), ExitCode::SUCCESS);
    }
    match variable("CNI_COMMAND").unwrap_or_default().as_str() {
        "" => {
            let versions: Vec<_> = versions.into_iter().map(Version::as_str).collect();
            tell(program::version_line(name));
            tell(format_args!("CNI protocol versions supported: {}", versions.join(", ")));
            return ExitCode::SUCCESS;
        }
        "VERSION" => {
            return print(json!({"cniVersion": Version::LATEST, "supportedVersions": versions}), ExitCode::SUCCESS);
        }
        _ => {}
    }
    let call = Call::from_process();
    let (version, verb) = call.as_ref().map_or((Version::LATEST, Verb::Del), |call| (call.version, call.verb));
    match call.and_then(|call| serve(name, plugin, call)) {
        Ok(Some(result)) => print(json::pretty(&result), ExitCode::SUCCESS),
        Ok(None) => ExitCode::SUCCESS,
        Err(error) => print(json::pretty(&error.for_runtime(verb).to_json(version)), ExitCode::FAILURE),
    }
}

pub(crate) fn serve(name: &str, plugin: &dyn Plugin, call: Call) -> Result<Option<Value>> {
    let oldest = plugin.oldest_version();
    if call.version < oldest {
        // The ADD was refused the same way, so there is nothing to delete, and failing would strand the pod.
        if call.verb == Verb::Del {
            return Ok(None);
        }
        let message = format!("{name} needs cniVersion {oldest} or later, and the config has {}", call.version);
        return Err(Error::new(Code::INCOMPATIBLE_VERSION, message));
    }
    if matches!(call.verb, Verb::Add | Verb::Del) {
        refuse_own_namespace(&call.netns)?;
    }
    match call.verb {
        Verb::Add => return add(plugin, call).map(Some),
        Verb::Del => plugin.del(&call)?,
        Verb::Check => plugin.check(&call)?,
        Verb::Gc => plugin.gc(&call)?,
        Verb::Status => plugin.status(&call)?,
    }
    Ok(None)
}

/// A result that the config's version cannot express fails the ADD, which must then leave nothing.
fn add(plugin: &dyn Plugin, call: Call) -> Result<Value> {
    let result = plugin.add(&call)?;
    crate::Undo::on_failure(|undo| {
        undo.push(|| plugin.del(&Call { verb: Verb::Del, ..call.clone() }));
        result.to_json(call.version)
    })
}

/// Acting on our own namespace would reconfigure the node.
fn refuse_own_namespace(netns: &str) -> Result<()> {
    let overridden = variable("CNI_NETNS_OVERRIDE").is_some_and(|value| crate::args::is_true(&value));
    if !overridden && file::is_same(netns.as_ref(), "/proc/self/ns/net".as_ref()) {
        let message = "CNI_NETNS is the plugin's own network namespace; set CNI_NETNS_OVERRIDE=1 if that is meant";
        return Err(Error::new(Code::INVALID_NETNS, message));
    }
    Ok(())
}

/// An answer that did not reach the runtime is a failure.
fn print(answer: impl Display, status: ExitCode) -> ExitCode {
    io::stdout().write_all(format!("{answer}\n").as_bytes()).map_or(ExitCode::FAILURE, |()| status)
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic if the runtime has stopped listening.
pub(crate) fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
