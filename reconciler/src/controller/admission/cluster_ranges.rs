//! The ranges of the cluster's own pods and Services, which an extra network must keep clear of.
//!
//! They are read when a network is applied, and not watched: nodes are many and change often, and their ranges do not.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use braid_cluster::{Failure, Node, Object, Pager, Query, ServiceCIDR};
use ipnet::IpNet;
use kube::Client;
use serde::Deserialize;
use tokio::sync::watch;

const LIFETIME: Duration = Duration::from_secs(300);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct ClusterRanges {
    pub(super) pods: Vec<IpNet>,
    pub(super) services: Vec<IpNet>,
}

#[derive(Default)]
pub(super) struct Cache {
    ranges: watch::Sender<Option<Arc<ClusterRanges>>>,
    /// When the last reading began.
    read_at: Mutex<Option<Instant>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(alias = "podCIDRs")]
    cidrs: Vec<String>,
}

impl Cache {
    /// What was last read. Only the first reading is waited for, and if it takes longer than `timeout` it goes on alone.
    pub(super) async fn get(&self, client: &Client, timeout: Duration) -> Arc<ClusterRanges> {
        let is_due = self.read_at.lock().is_ok_and(|mut read_at| {
            let is_due = read_at.is_none_or(|at| at.elapsed() > LIFETIME);
            *read_at = if is_due { Some(Instant::now()) } else { *read_at };
            is_due
        });
        if is_due {
            let (ranges, pager) = (self.ranges.clone(), Pager::new(client.clone(), REQUEST_TIMEOUT));
            tokio::spawn(async move {
                let (pods, services) = tokio::join!(list::<Node>(&pager), list::<ServiceCIDR>(&pager));
                ranges.send_replace(Some(Arc::new(ClusterRanges { pods, services })));
            });
        }
        let _ = tokio::time::timeout(timeout, self.ranges.subscribe().wait_for(Option::is_some)).await;
        self.ranges.borrow().clone().unwrap_or_default()
    }
}

/// As many as could be read. Before 1.33, Kubernetes has no ServiceCIDR.
async fn list<K: kube::Resource<DynamicType = ()>>(pager: &Pager) -> Vec<IpNet> {
    let mut ranges = Vec::new();
    let note =
        |object: Object<Spec>| ranges.extend(object.spec.cidrs.iter().filter_map(|text| text.parse::<IpNet>().ok()));
    let outcome = pager.each::<K, _>(Query::default(), note).await;
    if let Some(error) = outcome.err().filter(|error| error.failure != Failure::NotFound) {
        tracing::warn!("{error}");
    }
    ranges
}
