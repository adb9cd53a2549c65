//! The annotations of a pod or a pod template.

use std::collections::{BTreeMap, HashSet};

use braid_cluster::Container;
use braid_cni::{Finding, closest, quote};
use braid_multus::{DEFAULT_NETWORK, NETWORKS, Selection};
use braid_netconf::pod_identity::{IdentityKeys, honours_claims};

use super::{Definitions, Location, error};

pub const HOST_NETWORK: &str = "a pod with hostNetwork gets no extra networks; remove one or the other";
/// Where Multus looks for a pod's own default network, unless the nodes' config says otherwise.
const MULTUS_NAMESPACE: &str = "kube-system";

#[derive(Default)]
pub struct PodSpec {
    pub namespace: String,
    pub host_network: bool,
    /// Each container's `resources.limits`. `None` if they are not known.
    pub limits: Option<Vec<(String, u64)>>,
    /// Whether it has `resourceClaims`.
    pub has_resource_claims: bool,
    /// Those that are Multus's, or were meant to be.
    pub annotations: Vec<(Location, String, String)>,
}

/// The networks that pods can name.
pub struct Catalog<'a> {
    pub definitions: Definitions,
    /// Whether a namespace is known to have no others.
    pub is_complete: &'a dyn Fn(&str) -> bool,
    /// The IPAMClaims of the pods' namespaces, as `namespace/name`. `None` if they are not known.
    pub claims: Option<HashSet<String>>,
}

/// The annotation of Multus's that `key` is, or is a misspelling of.
pub fn intended_key(key: &str) -> Option<&'static str> {
    closest(key, [NETWORKS, DEFAULT_NETWORK]).or_else(|| {
        // The domain has five parts, which people shuffle and drop.
        key.strip_suffix("/networks").filter(|domain| domain.contains("cni.cncf")).map(|_| NETWORKS)
    })
}

/// A count of devices. One with a suffix, such as `1k`, is more than a pod can ask for.
pub fn quantity(text: &str) -> u64 {
    text.parse().unwrap_or(u64::MAX)
}

/// The value of [`PodSpec::limits`] for these containers.
pub fn limits<'a>(containers: impl Iterator<Item = &'a Container>) -> Vec<(String, u64)> {
    containers.flat_map(Container::limits).map(|(resource, count)| (resource.to_owned(), quantity(count))).collect()
}

impl PodSpec {
    pub fn add(&mut self, location: Location, key: &str, value: &str) {
        if intended_key(key).is_some() {
            self.annotations.push((location, key.to_owned(), value.to_owned()));
        }
    }

    fn annotation(&self, name: &str) -> Option<(&Location, &str)> {
        self.annotations.iter().find(|(_, key, _)| key == name).map(|(location, _, value)| (location, value.as_str()))
    }

    /// The extra networks that it asks for, if it names them in a valid annotation.
    pub fn selections(&self) -> Option<(&Location, Vec<Selection>)> {
        let (location, text) = self.annotation(NETWORKS)?;
        Some((location, braid_multus::parse_networks(text, &self.namespace, &mut Vec::new()).ok()?))
    }

    /// The network that it takes in place of the node's primary, as `namespace/name`.
    pub fn own_primary(&self) -> Option<String> {
        let (_, text) = self.annotation(DEFAULT_NETWORK)?;
        Some(braid_multus::parse_default_network(text, MULTUS_NAMESPACE, &mut Vec::new()).ok()?.qualified_name())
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
        findings.extend(self.check_needs(selections, catalog));
        findings
    }

    /// What its networks need of the pod, beside a valid annotation.
    pub fn check_needs(&self, selections: &[Selection], catalog: &Catalog<'_>) -> Vec<Finding> {
        let mut findings = self.missing_devices(selections, catalog);
        findings.extend(selections.iter().filter_map(|selection| self.missing_claim(selection, catalog)));
        findings
    }

    /// A network that has not opted in ignores the reference, which has a finding of its own.
    fn missing_claim(&self, selection: &Selection, catalog: &Catalog<'_>) -> Option<Finding> {
        let claim = format!("{}/{}", self.namespace, selection.ipam_claim()?);
        let network = catalog.definitions.get(&selection.qualified_name())?.network.as_ref()?;
        let is_needed = IdentityKeys::of(network).ok()?.allow_persistent_ips && honours_claims(network);
        (is_needed && !catalog.claims.as_ref()?.contains(&claim)).then(|| {
            error(format!("IPAMClaim {claim} does not exist; create it, or correct the pod's ipam-claim-reference"))
        })
    }

    /// Only a warning: a webhook may add the request, and a resource may only steer the scheduler.
    fn missing_devices(&self, selections: &[Selection], catalog: &Catalog<'_>) -> Vec<Finding> {
        // Which resource a claim's devices are of is known only once they are allocated.
        if self.has_resource_claims {
            return Vec::new();
        }
        let mut needed = BTreeMap::<&String, (String, u64)>::new();
        for name in selections.iter().filter(|it| !it.names_device()).map(Selection::qualified_name) {
            if let Some(resource) = catalog.definitions.get(&name).and_then(|each| each.resource.as_ref()) {
                needed.entry(resource).or_insert((name, 0)).1 += 1;
            }
        }
        let missing = |(resource, (network, count)): (&String, (String, u64))| {
            let limits = self.limits.as_ref()?.iter().filter(|(name, _)| name == resource);
            let (requested, resource) = (limits.fold(0, |sum, (_, n)| n.saturating_add(sum)), quote(resource));
            (requested < count).then(|| {
                Finding::warning(format!(
                    "network {network} needs a device of resource {resource}, and the pod requests {requested} of the \
                     {count} that its networks need; set {resource}: {count} in a container's resources.limits, or \
                     give the pod a claim"
                ))
            })
        };
        needed.into_iter().filter_map(missing).collect()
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
