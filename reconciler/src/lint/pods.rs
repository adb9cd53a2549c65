//! The annotations of a pod or a pod template.

use braid_cni::{Finding, closest, quote};
use braid_multus::{DEFAULT_NETWORK, NETWORKS, Selection};

use super::{Definitions, Location, error};

pub const HOST_NETWORK: &str = "a pod with hostNetwork gets no extra networks; remove one or the other";
/// Where Multus looks for a pod's own default network, unless the nodes' config says otherwise.
const MULTUS_NAMESPACE: &str = "kube-system";

#[derive(Default)]
pub struct PodSpec {
    pub namespace: String,
    pub host_network: bool,
    /// Those that are Multus's, or were meant to be.
    pub annotations: Vec<(Location, String, String)>,
}

/// The networks that pods can name.
pub struct Catalog<'a> {
    pub definitions: Definitions,
    /// Whether a namespace is known to have no others.
    pub is_complete: &'a dyn Fn(&str) -> bool,
}

/// The annotation of Multus's that `key` is, or is a misspelling of.
pub fn intended_key(key: &str) -> Option<&'static str> {
    closest(key, [NETWORKS, DEFAULT_NETWORK]).or_else(|| {
        // The domain has five parts, which people shuffle and drop.
        key.strip_suffix("/networks").filter(|domain| domain.contains("cni.cncf")).map(|_| NETWORKS)
    })
}

impl PodSpec {
    pub fn add(&mut self, location: Location, key: &str, value: &str) {
        if intended_key(key).is_some() {
            self.annotations.push((location, key.to_owned(), value.to_owned()));
        }
    }

    pub(super) fn check(&self, catalog: &Catalog<'_>) -> Vec<(&Location, Finding)> {
        let mut all = Vec::new();
        for (location, key, value) in &self.annotations {
            let mut findings = Vec::new();
            let outcome = match key.as_str() {
                NETWORKS => braid_multus::parse_networks(value, &self.namespace, &mut findings)
                    .map(|selections| findings.extend(self.check_selections(&selections, catalog))),
                DEFAULT_NETWORK => {
                    braid_multus::parse_default_network(value, MULTUS_NAMESPACE, &mut findings).map(drop)
                }
                misspelt => {
                    let intended = intended_key(misspelt).unwrap_or(NETWORKS);
                    findings.push(Finding::warning(format!(
                        "annotation {} is ignored; did you mean {intended:?}?",
                        quote(misspelt)
                    )));
                    Ok(())
                }
            };
            all.extend(findings.into_iter().chain(outcome.err().map(Finding::from)).map(|finding| (location, finding)));
        }
        all
    }

    fn check_selections(&self, selections: &[Selection], catalog: &Catalog<'_>) -> Vec<Finding> {
        let mut findings = Vec::new();
        if self.host_network && !selections.is_empty() {
            findings.push(Finding::warning(HOST_NETWORK));
        }
        // The names that Multus chooses depend on the nodes' default networks, so only the pod's own can be judged.
        let mut taken = vec!["eth0", "lo"];
        for selection in selections {
            if let Some(name) = &selection.interface {
                if taken.contains(&name.as_str()) {
                    let network = selection.qualified_name();
                    findings.push(error(format!("interface {} is taken; give {network} another", quote(name))));
                }
                taken.push(name);
            }
            match catalog.definitions.get(&selection.qualified_name()) {
                Some(definition) => {
                    findings
                        .extend(definition.network.iter().flat_map(|it| braid_multus::lint_selection(selection, it)));
                }
                None => findings.extend(catalog.undefined(selection)),
            }
        }
        findings
    }
}

impl Catalog<'_> {
    fn undefined(&self, selection: &Selection) -> Option<Finding> {
        let all = || self.definitions.values();
        let nearby = all().filter(|each| each.namespace == selection.namespace).map(|each| each.name.as_str());
        let similar = closest(&selection.name, nearby);
        let name = selection.qualified_name();
        if (self.is_complete)(&selection.namespace) {
            let elsewhere = || all().find(|each| each.name == selection.name).map(|each| each.qualified_name());
            let advice =
                similar.map(str::to_owned).or_else(elsewhere).map(|intended| format!("did you mean {intended:?}?"));
            let advice = advice.unwrap_or_else(|| "create it, or correct the annotation".to_owned());
            return Some(error(format!("network {name} does not exist; {advice}")));
        }
        // It may be defined elsewhere. Siblings such as vlan10 and vlan11, or lan-a and lan-b, are no misspellings.
        let stem = |name: &str| {
            let stem = name.rsplit_once('-').filter(|(_, end)| end.len() == 1).map_or(name, |(stem, _)| stem);
            stem.replace(|c: char| c.is_ascii_digit(), "")
        };
        let intended = similar.filter(|intended| stem(intended) != stem(&selection.name))?;
        Some(Finding::warning(format!("network {name} is not in these files; did you mean {intended:?}?")))
    }
}
