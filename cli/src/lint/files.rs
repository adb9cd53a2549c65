//! Finding the networks and pods in files.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use braid_cni::{Finding, closest, quote};

use super::document::{self, Node, Syntax, Value};
use super::placement::{Controller, MACHINE, Placement, Replicas};
use super::pods::quantity;
use super::{LintInput, Location, PodSpec, error};
use crate::error::{Error, Result};
use crate::networks::Definition;

const DEFINITION: &str = "NetworkAttachmentDefinition";
const API_VERSION: &str = "k8s.cni.cncf.io/v1";
const EXTENSIONS: [&str; 5] = ["yaml", "yml", "json", "conf", "conflist"];
const MAX_FILE: u64 = 256 << 20;
/// Where workloads keep the template of their pods.
const TEMPLATES: [&[&str]; 3] = [&["spec", "template"], &["spec", "jobTemplate", "spec", "template"], &["template"]];

/// Reads files, folders and `-`. Objects that name no namespace are in `namespace`.
pub(super) fn read(paths: &[PathBuf], recursive: bool, namespace: &str) -> Result<LintInput> {
    let (mut input, mut has_content) = (LintInput::default(), false);
    for path in paths {
        for file in if path.is_dir() { files_in(path, recursive)? } else { vec![path.clone()] } {
            let text = document::decode(&content(&file).map_err(|source| Error::Read { path: file.clone(), source })?);
            has_content |= File { name: label(&file), text: &text, namespace, input: &mut input }.read();
        }
    }
    // The command before us in a pipe has probably failed.
    if !has_content {
        return Err(Error::Empty(crate::output::listed(paths.iter().map(|path| label(path)), ", ")));
    }
    Ok(input)
}

fn label(path: &Path) -> String {
    if path == "-" { "<stdin>".to_owned() } else { path.display().to_string() }
}

fn content(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE {
        return Err(io::Error::other("it is larger than the limit of 256 MiB"));
    }
    Ok(bytes)
}

/// Links to folders are not followed, so there are no cycles.
fn files_in(folder: &Path, recursive: bool) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|source| Error::Read { path: folder.to_owned(), source })?;
    paths.sort();
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            let is_manifest =
                EXTENSIONS.iter().any(|known| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(known)));
            files.extend(is_manifest.then_some(path));
        } else if recursive && !path.is_symlink() {
            files.extend(files_in(&path, true)?);
        }
    }
    Ok(files)
}

/// Passing over an object whose kind is misspelt would look like approval.
fn intended_kind(node: &Node, kind: &str) -> Option<&'static str> {
    let by_shape = match node.text_at(&["apiVersion"]) {
        Some(API_VERSION) if node.at(&["spec", "config"]).is_some() => Some(DEFINITION),
        Some("v1") if node.at(&["spec", "containers"]).is_some() => Some("Pod"),
        _ => None,
    };
    by_shape.or_else(|| closest(kind, [DEFINITION])).filter(|_| !kind.is_empty())
}

/// `object` is the pod, or the workload with its template.
fn placement(object: &Node, kind: &str, pod: &Node) -> Placement {
    let number = |path: &[&str]| match object.at(path)?.value {
        Value::Number(number) => Some(u64::from(number as u32)),
        _ => None,
    };
    let count = number(&["spec", "replicas"]).or(number(&["spec", "parallelism"])).unwrap_or(1);
    let name = object.text_at(&["metadata", "name"]).unwrap_or_default();
    let controller = match kind {
        "StatefulSet" => {
            let first = number(&["spec", "ordinals", "start"]).unwrap_or(0);
            Controller::StatefulSet { name: name.to_owned(), ordinals: first..first + count }
        }
        "Pod" => {
            let mut owners = object.items_at(&["metadata", "ownerReferences"]).iter();
            let set = owners.find(|owner| owner.text_at(&["kind"]) == Some("StatefulSet"));
            Controller::of_pod(name, set.and_then(|set| set.text_at(&["name"])))
        }
        "Deployment" | "ReplicaSet" | "DaemonSet" | "Job" | "CronJob" => Controller::Other,
        _ => Controller::Unknown,
    };
    let replicas = match kind {
        "DaemonSet" => Replicas::OnEachNode,
        _ if count > 1 => Replicas::Several,
        _ => Replicas::One,
    };
    let node = pod.text_at(&["spec", "nodeName"]).unwrap_or_default().to_owned();
    let machine = pod.text_at(&["metadata", "annotations", MACHINE]).map(str::to_owned);
    Placement { replicas, controller, node, machine }
}

/// `None` if the node has no containers, as in a patch or a virtual machine's template.
fn limits(pod: &Node) -> Option<Vec<(String, u64)>> {
    pod.at(&["spec", "containers"])?;
    let containers = ["containers", "initContainers"].into_iter().flat_map(|key| pod.items_at(&["spec", key]));
    let limits = containers.filter_map(|container| container.at(&["resources", "limits"])?.members()).flatten();
    let count = |node: &Node| match &node.value {
        Value::Number(count) => *count as u64,
        Value::Text(count) => quantity(count),
        _ => 0,
    };
    Some(limits.map(|(resource, node)| (resource.clone(), count(node))).collect())
}

struct File<'a> {
    name: String,
    text: &'a str,
    namespace: &'a str,
    input: &'a mut LintInput,
}

impl File<'_> {
    /// Says whether the file has any document.
    fn read(&mut self) -> bool {
        match document::parse(self.text) {
            Err(Syntax { line, column, message }) => {
                self.input.note(&Location { column: Some(column), ..self.location(line, "") }, error(message));
            }
            Ok(documents) => match &documents[..] {
                [] => return false,
                [only] if self.is_bare_config(only) => {
                    let definition = Definition::new(String::new(), "file".to_owned(), self.text.to_owned());
                    self.input.networks.push((self.config_location(1, "", self.text), definition));
                }
                all => all.iter().for_each(|document| self.object(document, None)),
            },
        }
        true
    }

    /// A `.conf` or `.conflist`, as it would lie on a node.
    fn is_bare_config(&self, document: &Node) -> bool {
        let has = |key: &str| document.at(&[key]).is_some();
        self.text.trim_start().starts_with('{')
            && !has("kind")
            && ["cniVersion", "type", "plugins"].into_iter().any(has)
    }

    /// The API server leaves the kind out of the items of a list such as a PodList.
    fn object(&mut self, node: &Node, listed_kind: Option<&str>) {
        let kind = node.text_at(&["kind"]).or(listed_kind).unwrap_or_default();
        match &node.value {
            Value::Null => return,
            Value::List(items) => return items.iter().for_each(|item| self.object(item, listed_kind)),
            Value::Map(_) => {}
            _ => return self.note(node, "", error("this is not a Kubernetes object")),
        }
        if let Some(items) = node.at(&["items"]).filter(|items| matches!(items.value, Value::List(_))) {
            return self.object(items, kind.strip_suffix("List"));
        }
        let namespace = node.text_at(&["metadata", "namespace"]).filter(|name| !name.is_empty());
        let namespace = namespace.unwrap_or(self.namespace);
        let name =
            ["name", "generateName"].iter().find_map(|key| node.text_at(&["metadata", key])).unwrap_or("unnamed");
        let object = format!("{} {namespace}/{name}", if kind == DEFINITION { "network" } else { kind }.to_lowercase());
        if kind == DEFINITION {
            self.definition(node, &object, namespace, name);
        } else if kind == "Pod" {
            self.pod(node, &object, namespace, placement(node, kind, node));
        } else if let Some(intended) = intended_kind(node, kind) {
            self.note(node, "", error(format!("kind {} is unknown; did you mean {intended:?}?", quote(kind))));
        } else if kind.is_empty() && ["apiVersion", "metadata", "spec"].iter().any(|key| node.at(&[key]).is_some()) {
            self.note(node, "", error("the object has no \"kind\""));
        } else if let Some(template) = TEMPLATES.iter().find_map(|path| node.at(path)).filter(|_| !kind.is_empty()) {
            let annotation = |node: &'_ Node| node.at(&["metadata", "annotations", braid_multus::NETWORKS]).is_some();
            if annotation(node) && !annotation(template) {
                let message =
                    format!("annotation {} has no effect here; move it to the pod template", braid_multus::NETWORKS);
                self.note(node, &object, Finding::warning(message));
            }
            self.pod(template, &object, namespace, placement(node, kind, template));
        }
    }

    fn definition(&mut self, node: &Node, object: &str, namespace: &str, name: &str) {
        if node.at(&["apiVersion"]).is_some() && node.text_at(&["apiVersion"]) != Some(API_VERSION) {
            self.note(node, object, error(format!("apiVersion must be {API_VERSION}")));
        }
        let (line, config) = match node.at(&["spec", "config"]) {
            Some(Node { line, value: Value::Text(config) }) => (*line, config.as_str()),
            Some(other) => {
                self.note(other, object, error("spec.config must be a string of JSON; put it under \"config: |\""));
                (other.line, "")
            }
            None => {
                // With no config, Multus looks for one on the node. A stray key shows that this was not the intent.
                let in_spec = node.at(&["spec"]).and_then(Node::members).into_iter().flatten();
                let on_top = node.members().into_iter().flatten();
                let on_top = on_top.filter(|(key, _)| *key != "spec" && closest(key, ["config", "spec"]).is_some());
                if let Some((key, stray)) = in_spec.filter(|(key, _)| *key != "config").chain(on_top).next() {
                    self.note(
                        stray,
                        object,
                        error(format!("key {} is ignored; the config goes in spec.config", quote(key))),
                    );
                }
                (node.line, "")
            }
        };
        let resource = node.text_at(&["metadata", "annotations", braid_multus::RESOURCE_NAME]);
        let mut definition = Definition::new(namespace.to_owned(), name.to_owned(), config.to_owned());
        definition.resource = resource.filter(|name| !name.is_empty()).map(str::to_owned);
        self.input.networks.push((self.config_location(line, object, config), definition));
    }

    fn pod(&mut self, node: &Node, object: &str, namespace: &str, placement: Placement) {
        let mut pod = PodSpec { namespace: namespace.to_owned(), limits: limits(node), ..PodSpec::default() };
        pod.host_network = node.at(&["spec", "hostNetwork"]).is_some_and(|flag| flag.value == Value::Flag(true));
        pod.has_resource_claims = !node.items_at(&["spec", "resourceClaims"]).is_empty();
        for (key, value) in node.at(&["metadata", "annotations"]).and_then(Node::members).into_iter().flatten() {
            match &value.value {
                Value::Text(text) => pod.add(self.config_location(value.line, object, text), key, text),
                Value::Null => {}
                _ if super::pods::intended_key(key).is_some() => {
                    self.note(value, object, error(format!("annotation {key} must be a string; put it in quotes")));
                }
                _ => {}
            }
        }
        self.input.pods.push((pod, Some(placement)));
    }

    /// The location of a string of JSON that starts at `line`, or of its syntax error if the file has that line verbatim.
    fn config_location(&self, line: usize, object: &str, json: &str) -> Location {
        let fault = || {
            let is_json = json.trim_start().starts_with(['{', '[']);
            let error = is_json.then(|| serde_json::from_str::<serde_json::Value>(json).err())??;
            let (number, at_fault) = (error.line(), json.lines().nth(error.line().checked_sub(1)?)?);
            // A block's text starts on the line after its `|`.
            let mut near = (1..).zip(self.text.lines()).skip((line + number).saturating_sub(2)).take(2);
            let (line, start) = near.find_map(|(line, text)| Some((line, text.rfind(at_fault)?)))?;
            Some(Location { column: Some(start + error.column()), ..self.location(line, object) })
        };
        fault().unwrap_or_else(|| self.location(line, object))
    }

    fn location(&self, line: usize, object: &str) -> Location {
        let object = Some(object.to_owned()).filter(|object| !object.is_empty());
        Location { file: Some(self.name.clone()), line: Some(line), column: None, object }
    }

    fn note(&mut self, node: &Node, object: &str, finding: Finding) {
        self.input.note(&self.location(node.line, object), finding);
    }
}
