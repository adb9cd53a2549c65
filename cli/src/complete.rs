//! Completion of `kubectl braid ...`, for which kubectl runs a program called `kubectl_complete-braid`.

use std::time::Duration;

use braid_cluster::Pod;
use clap::{Arg, Command, CommandFactory};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;

use crate::options::{Options, Target};
use crate::session::{self, Session};

pub(crate) const PROGRAM: &str = "kubectl_complete-braid";
/// The last line of an answer tells the shell whether to offer files.
const WITH_FILES: &str = ":0\n";
const WITHOUT_FILES: &str = ":4\n";
/// A key press must not hang the shell.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The answer for a command line whose last word is being typed.
pub(crate) async fn answer(words: &[String]) -> String {
    let (typed, before) = words.split_last().map_or(("", &[][..]), |(last, before)| (last.as_str(), before));
    let mut root = Options::command();
    root.build();
    let command = before.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let (flag, typed) = match typed.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => (Some(flag), value),
        _ => (before.last().map(String::as_str), typed),
    };
    let flag_needing_value = flag.and_then(|flag| {
        command.get_arguments().find(|arg| arg.get_action().takes_values() && spellings(arg).any(|each| each == flag))
    });
    let candidates =
        match flag_needing_value.or_else(|| command.get_positionals().next().filter(|_| !typed.starts_with('-'))) {
            Some(arg) if ["files", "kubeconfig"].contains(&arg.get_id().as_str()) => return WITH_FILES.to_owned(),
            Some(arg) => {
                tokio::time::timeout(TIMEOUT, values(arg, target(before))).await.ok().flatten().unwrap_or_default()
            }
            None if typed.starts_with('-') => command.get_arguments().flat_map(spellings).collect(),
            None => command.get_subcommands().map(described).collect(),
        };
    let matching = candidates.into_iter().filter(|candidate| candidate.starts_with(typed));
    matching.map(|candidate| candidate + "\n").chain([WITHOUT_FILES.to_owned()]).collect()
}

fn spellings(arg: &Arg) -> impl Iterator<Item = String> {
    let long = arg.get_long().map(|long| format!("--{long}"));
    long.into_iter().chain(arg.get_short().map(|short| format!("-{short}")))
}

fn described(command: &Command) -> String {
    format!("{}\t{}", command.get_name(), command.get_about().unwrap_or_default())
}

/// The flags typed so far. The line is incomplete, so the parser proper would refuse it.
fn target(words: &[String]) -> Target {
    let value = |flags: &[&str]| {
        let joined = words.iter().filter_map(|word| word.split_once('='));
        let mut pairs = joined.chain(words.windows(2).map(|pair| (pair[0].as_str(), pair[1].as_str())));
        pairs.find(|(flag, _)| flags.contains(flag)).map(|(_, value)| value.to_owned())
    };
    Target {
        kubeconfig: value(&["--kubeconfig"]).map(Into::into),
        context: value(&["--context"]),
        namespace: value(&["-n", "--namespace"]),
        all_namespaces: words.iter().any(|word| word == "-A" || word == "--all-namespaces"),
    }
}

async fn values(arg: &Arg, target: Target) -> Option<Vec<String>> {
    match arg.get_id().as_str() {
        "context" => Some(session::kubeconfig(&target).ok()??.contexts.into_iter().map(|each| each.name).collect()),
        "namespace" => {
            let session = Session::open(&target).await.ok()?;
            session.list(None, "", |each: PartialObjectMeta<Namespace>| each.metadata.name).await.ok()
        }
        "name" => {
            let session = Session::open(&target).await.ok()?;
            session.list(session.namespace(), "", |each: PartialObjectMeta<Pod>| each.metadata.name).await.ok()
        }
        _ => Some(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()),
    }
}
