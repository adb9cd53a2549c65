//! The cluster's address ranges: from Multus's config, and from the ServiceCIDR objects.

use std::net::{IpAddr, Ipv4Addr};

use braid_cluster::ServiceCIDR;
use braid_cni::{Error, Finding, Result, quote};
use braid_netconf::cluster_routes::KEY;
use ipnet::IpNet;
use tokio::sync::Notify;

use crate::settings::Settings;
use crate::watch::WatchCache;

/// Where NodeLocal DNSCache listens by convention.
const NODE_LOCAL_DNS: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 20, 10));

/// The ServiceCIDR objects, which the daemon watches only once a pod has needed them and the cluster has served them.
#[derive(Default)]
pub(crate) struct ServiceRangeCache {
    pub(crate) objects: WatchCache<ServiceRanges>,
    pub(crate) start_watch: Notify,
}

/// The ranges of one ServiceCIDR.
pub(crate) struct ServiceRanges(Vec<IpNet>);

impl From<ServiceCIDR> for ServiceRanges {
    fn from(object: ServiceCIDR) -> Self {
        let cidrs = object.spec.and_then(|spec| spec.cidrs).unwrap_or_default();
        Self(cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect())
    }
}

impl ServiceRangeCache {
    /// Calls `list` unless the watch has an answer. One from a watch that has fallen behind serves too, because running
    /// pods are updated when it catches up.
    pub(crate) fn get(&self, list: impl FnOnce() -> Result<Vec<ServiceCIDR>>) -> Result<Vec<IpNet>> {
        let watched: Vec<_> = self.objects.all().iter().flat_map(|object| object.0.clone()).collect();
        if !watched.is_empty() {
            return Ok(watched);
        }
        let listed = list()?;
        if !listed.is_empty() {
            self.start_watch.notify_one();
        }
        Ok(listed.into_iter().flat_map(|object| ServiceRanges::from(object).0).collect())
    }
}

/// What stays on the primary. The keys are parsed only here, so that a mistake in them stops no other pod.
pub(crate) fn resolve(settings: &Settings, discover: impl FnOnce() -> Result<Vec<IpNet>>) -> Result<Vec<IpNet>> {
    let mut ranges = parse("clusterRoutes", &settings.cluster_routes)?;
    if ranges.is_empty() {
        ranges = [parse("serviceCIDR", &settings.service_cidr)?, discover()?].concat();
        if ranges.is_empty() {
            return Err(Error::config(format!(
                "{KEY} needs the cluster's service range, and Multus can read no ServiceCIDR object; \
                 set the chart's global.serviceCIDR or clusterRoutes"
            )));
        }
        ranges.extend(parse("clusterCIDR", &settings.cluster_cidr)?);
        ranges.extend(parse("clusterDNS", &settings.cluster_dns)?);
        ranges.push(NODE_LOCAL_DNS.into());
    }
    ranges.sort();
    ranges.dedup();
    Ok(ranges)
}

/// No API gives the range of the cluster's pods.
pub(crate) fn lint(settings: &Settings) -> Option<Finding> {
    (settings.cluster_routes.is_empty() && settings.cluster_cidr.is_empty()).then(|| {
        Finding::warning(format!(
            "{KEY} does not know the cluster's pod range, so traffic to other pods may leave by the new default route; \
             set the chart's global.clusterCIDR"
        ))
    })
}

/// Ranges and single addresses, separated by commas.
fn parse(key: &str, list: &str) -> Result<Vec<IpNet>> {
    let parse_one = |text: &str| {
        let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok();
        range.filter(|range| range.prefix_len() > 0).map(|range| range.trunc()).ok_or_else(|| {
            let text = quote(text);
            Error::config(format!("{KEY} cannot use {text} in Multus's {key:?}; give a range such as 10.43.0.0/16"))
        })
    };
    list.split(',').map(str::trim).filter(|text| !text.is_empty()).map(parse_one).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn resolved(config: &Value, discovered: &str) -> Result<String> {
        let ranges = resolve(&Settings::new(config, &Default::default())?, || parse("", discovered))?;
        Ok(ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_config_and_the_cluster_add_up_unless_a_list_overrides_both() {
        let mut config =
            json!({"clusterCIDR": "10.42.0.1/16, fd42::/56", "serviceCIDR": "10.43.0.0/16", "clusterDNS": "10.0.0.53"});
        assert_eq!(
            resolved(&config, "10.44.0.0/24,10.43.0.0/16").unwrap(),
            "10.0.0.53/32 10.42.0.0/16 10.43.0.0/16 10.44.0.0/24 169.254.20.10/32 fd42::/56"
        );
        config["clusterRoutes"] = "10.0.0.0/8".into();
        assert_eq!(resolved(&config, "172.16.0.0/24").unwrap(), "10.0.0.0/8");
    }

    #[test]
    fn no_service_range_or_a_bad_range_is_an_error_that_names_the_key() {
        for (config, cause) in [
            (json!({"clusterCIDR": "10.42.0.0/16"}), "needs the cluster's service range"),
            (json!({"serviceCIDR": "10.43.0.0/33"}), "cannot use \"10.43.0.0/33\" in Multus's \"serviceCIDR\""),
            (json!({"clusterRoutes": "::/0"}), "cannot use \"::/0\""),
        ] {
            let error = resolved(&config, "").unwrap_err();
            assert!(error.msg.starts_with(&format!("keepClusterRoutes {cause}")), "{error}");
        }
    }
}
