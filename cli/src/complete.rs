//! Completion of `kubectl braid ...`, for which kubectl runs a program called `kubectl_complete-braid`.

use std::time::Duration;

use braid_cluster::{NetworkAttachmentDefinition, Node, Pod};
use clap::{Arg, Args, Command, CommandFactory, FromArgMatches};
use k8s_openapi::api::core::v1::Namespace;
use kube::Resource;
use kube::core::PartialObjectMeta;

use crate::options::{Options, Target};
use crate::session::Session;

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
        command.get_arguments().find(|arg| needs_value(arg) && spellings(arg).any(|each| each == flag))
    });
    let candidates =
        match flag_needing_value.or_else(|| command.get_positionals().next().filter(|_| !typed.starts_with('-'))) {
            Some(arg) if arg.get_value_names().is_some_and(|names| names.iter().any(|name| name == "FILE")) => {
                return WITH_FILES.to_owned();
            }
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

fn needs_value(arg: &Arg) -> bool {
    arg.get_action().takes_values() && !arg.is_require_equals_set()
}

/// The flags typed so far. The line is incomplete, so only those of the target go to the parser.
fn target(words: &[String]) -> Option<Target> {
    let mut parser = Target::augment_args(Command::new(PROGRAM)).no_binary_name(true).args_override_self(true);
    parser.build();
    let (mut kept, mut words) = (Vec::new(), words.iter());
    while let Some(word) = words.next() {
        let flag = if word.starts_with("--") { word.split('=').next() } else { word.get(..2) };
        match parser.get_arguments().find(|arg| spellings(arg).any(|each| Some(each.as_str()) == flag)) {
            Some(arg) if needs_value(arg) && flag == Some(word) => {
                kept.extend(words.next().into_iter().flat_map(|value| [word, value]))
            }
            Some(_) => kept.push(word),
            None => {}
        }
    }
    Target::from_arg_matches(&parser.try_get_matches_from(kept).ok()?).ok()
}

async fn values(arg: &Arg, target: Option<Target>) -> Option<Vec<String>> {
    let file = || target.as_ref()?.connection.kubeconfig().ok()?;
    match arg.get_id().as_str() {
        "context" => Some(file()?.contexts.into_iter().map(|each| each.name).collect()),
        "cluster" => Some(file()?.clusters.into_iter().map(|each| each.name).collect()),
        "user" => Some(file()?.auth_infos.into_iter().map(|each| each.name).collect()),
        "namespace" => names::<Namespace>(&target?, false).await,
        "nodes" => names::<Node>(&target?, false).await,
        "name" => names::<Pod>(&target?, true).await,
        "network" | "subject" => names::<NetworkAttachmentDefinition>(&target?, true).await,
        _ => Some(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()),
    }
}

async fn names<K: Resource<DynamicType = ()>>(target: &Target, is_namespaced: bool) -> Option<Vec<String>> {
    let session = Session::open(target).await.ok()?;
    let namespace = session.namespace().filter(|_| is_namespaced);
    session.list(namespace, "", |each: PartialObjectMeta<K>| each.metadata.name).await.ok()
}
