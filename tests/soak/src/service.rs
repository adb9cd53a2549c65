//! A Service on an extra network, whose EndpointSlices must follow the kernels, and the admission webhook.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::kernel::Sandbox;
use crate::networks::DEFINITIONS;
use crate::run::WAIT_TIMEOUT;
use crate::{Network, Pod, Soak, lock};

const NETWORK: Network = Network::NodeAccess;
const SLICES: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dsoak";
const COMPARISON_PAUSE: Duration = Duration::from_secs(2);

/// A pod's name and one of its addresses.
pub(crate) type Endpoint = (String, IpAddr);

impl Soak {
    pub(crate) fn create_service(&self) {
        let annotations =
            json!({"k8s.v1.cni.cncf.io/service-network": NETWORK.name(), "services.braid/selector": "serial"});
        let service = json!({"metadata": {"name": "soak", "annotations": annotations},
            "spec": {"clusterIP": "None", "ports": [{"name": "web", "port": 80}]}});
        self.create("/api/v1/namespaces/default/services", &service);
    }

    pub(crate) fn endpoints(&self) -> BTreeSet<Endpoint> {
        let slices = self.list(SLICES);
        let endpoint = |each: &Value| {
            Some((each["targetRef"]["name"].as_str()?.to_owned(), each["addresses"][0].as_str()?.parse().ok()?))
        };
        let endpoints = slices.iter().flat_map(|slice| slice["endpoints"].as_array().into_iter().flatten());
        endpoints.map(|each| endpoint(each).expect("an endpoint has a pod and an address")).collect()
    }

    /// How the slices differ from the last scan of the kernels. They follow a pod within seconds, faults aside.
    pub fn service_differences(&self) -> Vec<String> {
        let published = self.endpoints();
        let live: BTreeSet<_> = self.checker.running().iter().flat_map(endpoints_of).collect();
        let missing =
            live.difference(&published).map(|(pod, address)| format!("the Service lacks {address} of pod {pod}"));
        let stale = published.difference(&live);
        let stale = stale.map(|(pod, address)| format!("the Service has {address}, which pod {pod} does not"));
        let differences = missing.chain(stale).collect();
        *lock(&self.published) = published;
        differences
    }

    /// Fails the soak if one difference lasts.
    pub(crate) fn compare_service_until_over(&self) {
        let mut ages = Ages::default();
        while !self.is_over() {
            let lasting = ages.older_than(WAIT_TIMEOUT, self.service_differences(), Instant::now());
            lock(&self.failures).extend(lasting);
            self.pause(COMPARISON_PAUSE);
        }
    }

    /// Waits until a comparison has found each of the pod's addresses in the slices.
    pub(crate) fn wait_published(&self, pod: &Pod) {
        let is_published = self.wait(&format!("the Service to have pod {}", pod.tag.name), || {
            let sandbox = self.checker.whole(pod.tag.serial)?;
            let is_published = endpoints_of(&sandbox).all(|endpoint| lock(&self.published).contains(&endpoint));
            (is_published || self.is_over()).then_some(is_published)
        });
        self.count("features.published-pods", is_published.into());
    }

    /// Whether the API server passes on the webhook's warning about a misspelt key. Nothing is stored.
    pub fn admission_warns(&self) -> bool {
        let mut definition = Network::Auto.definition_with(&json!({"type": "dhcp", "prioirty": 1}));
        definition["metadata"]["name"] = "misspelt".into();
        let reply = self.proxy.send("POST", &format!("{DEFINITIONS}?dryRun=All"), &definition);
        reply.is_some_and(|reply| reply.warnings.iter().any(|warning| warning.contains("prioirty")))
    }
}

fn endpoints_of(sandbox: &Sandbox) -> impl Iterator<Item = Endpoint> {
    let addresses = sandbox.addresses(NETWORK.name());
    sandbox.pod.iter().flat_map(move |(tag, _)| addresses.iter().map(|address| (tag.name.clone(), *address)))
}

/// Since when each difference has been found without a break.
#[derive(Default)]
struct Ages(HashMap<String, Instant>);

impl Ages {
    fn older_than(&mut self, limit: Duration, found: Vec<String>, now: Instant) -> Vec<String> {
        let since = |difference: String| (self.0.get(&difference).copied().unwrap_or(now), difference);
        self.0 = found.into_iter().map(since).map(|(since, difference)| (difference, since)).collect();
        self.0.iter().filter(|(_, since)| now - **since > limit).map(|(difference, _)| difference.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_difference_that_lasts_without_a_break_counts() {
        let (start, mut ages) = (Instant::now(), Ages::default());
        let mut at = |seconds, found: &[&str]| {
            let found = found.iter().map(|each| (*each).to_owned()).collect();
            ages.older_than(Duration::from_secs(10), found, start + Duration::from_secs(seconds))
        };
        assert!(at(0, &["lasting", "broken"]).is_empty() && at(5, &["lasting"]).is_empty());
        assert_eq!(at(11, &["lasting", "broken", "new"]), ["lasting"]);
    }
}
