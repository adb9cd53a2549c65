//! Whether upstream's Multus and Whereabouts could take over now, by the steps of `docs/migration.md`.

use std::collections::{BTreeMap, BTreeSet};

use braid_cni::json::{self, Object};
use braid_netconf::whereabouts::Storage;
use braid_reconciler::Held;
use serde::Serialize;
use serde_json::Value;

use super::storage::{Published, own_setting};
use crate::addresses::{self, NamespaceRecords};
use crate::components::{CONTROLLER, Component, WHEREABOUTS};
use crate::networks::{Definition, Definitions};
use crate::output::{abridged, counted};

/// Keys that upstream ignores, by where they are.
const NETWORK_KEYS: [&str; 3] = ["keepClusterRoutes", "stableMac", "allowPersistentIPs"];
const CHILD_LINK_KEYS: [&str; 2] = ["nodeAccess", "vlanId"];
const WHEREABOUTS_KEYS: [&str; 4] = ["sticky", "reserve_requested_ips", "by_ordinal", "detect_conflicts"];
const DHCP_KEYS: [&str; 6] = ["suppress", "sendHostname", "clientID", "useDNS", "detectConflicts", "families"];

#[derive(Debug, Serialize)]
pub(super) struct Rollback {
    pub(super) safe: bool,
    /// What must be done first.
    pub(super) obstacles: Vec<Obstacle>,
    /// What must be done after it.
    pub(super) afterwards: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Obstacle {
    kind: &'static str,
    pub(super) message: String,
}

pub(super) fn assess(
    components: &[Component],
    definitions: &Definitions,
    records: &[NamespaceRecords],
    published: &Published,
    services: &[String],
) -> Rollback {
    let mut obstacles = Vec::new();
    let mut add = |kind, message: String| obstacles.push(Obstacle { kind, message });
    let too_large: BTreeSet<_> =
        published.hints.iter().filter(|(_, hint)| hint.too_large).map(|(pool, _)| pool).collect();
    if !too_large.is_empty() {
        add(
            "pool-too-large",
            format!(
                "delete pods until each of these IPPools has under 10,000 addresses: {}",
                abridged(&too_large, ", ")
            ),
        );
    }
    let by_chart =
        components.iter().any(|each| each.name == WHEREABOUTS && each.storage.as_deref() == Some("per-address"));
    let by_networks = definitions.iter().filter(|(_, each)| own_setting(each) == Some(Storage::PerAddress));
    let places: Vec<_> = by_chart
        .then(|| "the chart's values".to_owned())
        .into_iter()
        .chain(by_networks.map(|(name, _)| format!("network {name}")))
        .collect();
    if !places.is_empty() {
        add("per-address", format!("take storage \"per-address\" out of {}", abridged(&places, ", ")));
    }
    let is_mirroring = published.controllers.values().any(|controller| controller.is_mirroring());
    if is_mirroring {
        add("mirroring", "upgrade with whereabouts.upstreamNodes=true, so that the nodes write the IPPools".to_owned());
    }
    // One that is away or still starting would take the IPPools over again.
    let is_wanted = |name| components.iter().any(|each| each.name == name && each.is_braid && each.desired > 0);
    let has_declined = published.controllers.values().any(|status| status.is_alive() && status.reason.is_some());
    if !is_mirroring && !has_declined && is_wanted(CONTROLLER) && is_wanted(WHEREABOUTS) {
        add("controller-undecided", "wait until a controller leads, with whereabouts.upstreamNodes=true".to_owned());
    }
    // Upstream reads only the IPPools. While the controller mirrors, they are always a moment behind.
    let unlisted = || addresses::all(records).map(|(_, held)| held).filter(|held| !held.in_pool && !held.is_parked());
    let has_pod = |held: &&Held| held.users().any(|user| user.pod_name().is_some());
    let stopped: BTreeSet<_> =
        unlisted().filter(|held| !has_pod(held)).filter_map(Held::ipam_claim).map(|claim| claim.to_string()).collect();
    if !stopped.is_empty() && !is_mirroring && too_large.is_empty() {
        add(
            "ipam-claims",
            format!(
                "start the machines of these IPAMClaims, whose addresses the IPPools lack: {}",
                abridged(stopped, ", ")
            ),
        );
    }
    let unlisted = unlisted().filter(has_pod).count();
    // Upstream's own nodes never complete a pool, and a rollback changes nothing for them.
    if unlisted > 0 && is_wanted(WHEREABOUTS) && !is_mirroring && places.is_empty() && too_large.is_empty() {
        let count = counted(unlisted, "address");
        add(
            "incomplete-pools",
            format!(
                "wait until the IPPools list the {count} that they lack; if they never do, see `kubectl braid doctor`"
            ),
        );
    }
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for (name, definition) in definitions {
        own_keys(definition).into_iter().for_each(|key| users.entry(key).or_default().push(name));
    }
    if !users.is_empty() {
        let each = users.iter().map(|(key, networks)| format!("{key} in {}", abridged(networks, ", ")));
        // To just remove `vlanId` or `nodeSelector` would put new pods on the wrong link or in the wrong range.
        add("braid-keys", format!("replace what upstream does not know: {}", crate::output::listed(each, "; ")));
    }
    if !services.is_empty() {
        let names = abridged(services, ", ");
        add(
            "services",
            format!("move clients off these Services and delete them, since upstream lets them go stale: {names}"),
        );
    }
    let has_claims = addresses::all(records).any(|(_, held)| held.holder.is_ipam_claim());
    let claims = has_claims.then(|| {
        "do not migrate the machines that have IPAMClaims; one that starts again gets another address".to_owned()
    });
    let dhcp: Vec<_> = definitions.iter().filter(|(_, each)| each.uses_ipam("dhcp")).map(|(name, _)| name).collect();
    let leases = (!dhcp.is_empty())
        .then(|| format!("recreate the pods of {} before their DHCP leases end", abridged(dhcp, ", ")));
    Rollback { safe: obstacles.is_empty(), obstacles, afterwards: leases.into_iter().chain(claims).collect() }
}

/// The keys by which a network asks for something that only Braid does.
fn own_keys(definition: &Definition) -> BTreeSet<&'static str> {
    let is_in_use = |object: &Object, key: &str| match json::get(object, key) {
        None | Some(Value::Null | Value::Bool(false)) => false,
        Some(Value::Number(number)) => number.as_u64() != Some(0),
        Some(Value::String(text)) => !["", "sandbox"].contains(&text.as_str()),
        Some(Value::Array(items)) => !items.iter().all(|item| item == "ipv4"),
        Some(Value::Object(members)) => !members.is_empty(),
        Some(Value::Bool(true)) => true,
    };
    let mut found = BTreeSet::new();
    let mut look = |object: &Object, keys: &[&'static str]| {
        found.extend(keys.iter().copied().filter(|key| is_in_use(object, key)))
    };
    definition.network.iter().filter_map(|network| network.config.as_object()).for_each(|top| look(top, &NETWORK_KEYS));
    for plugin in
        definition.plugins().iter().filter(|plugin| ["macvlan", "ipvlan", "vlan"].contains(&plugin.kind.as_str()))
    {
        if plugin.kind != "vlan" {
            look(&plugin.config, &CHILD_LINK_KEYS);
        }
        if json::get(&plugin.config, "master").and_then(Value::as_str).is_none_or(|name| name.contains('/')) {
            look(&plugin.config, &["master"]);
        }
    }
    for ipam in definition.ipam_sections() {
        match json::get(ipam, "type").and_then(Value::as_str) {
            Some("whereabouts") => look(ipam, &WHEREABOUTS_KEYS),
            Some("dhcp") => look(ipam, &DHCP_KEYS),
            _ => {}
        }
        let ranges = json::get(ipam, "ipRanges").and_then(Value::as_array).into_iter().flatten();
        ranges.filter_map(Value::as_object).for_each(|range| look(range, &["nodeSelector"]));
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_key_that_changes_something_and_that_upstream_lacks_is_an_obstacle() {
        let ranges = json!([{"range": "10.0.0.0/24", "nodeSelector": {"rack": "a"}}]);
        for (mut config, expected) in [
            (json!({"type": "macvlan", "master": "eth1", "nodeAccess": false, "vlanId": 0}), ""),
            (json!({"type": "vlan", "master": "eth1", "vlanId": 7}), ""),
            (json!({"type": "macvlan", "ipam": {"type": "dhcp", "clientID": "sandbox", "families": ["ipv4"]}}), ""),
            (json!({"type": "macvlan", "ipam": {"type": "dhcp", "suppress": ["gateway"]}}), "suppress"),
            (json!({"type": "macvlan", "master": "10.0.0.0/8", "vlanId": 7}), "master vlanId"),
            (
                json!({"type": "ipvlan", "master": ["a", "b"], "ipam": {"type": "dhcp", "families": ["ipv6"]}}),
                "families master",
            ),
            (
                json!({"stableMac": true, "plugins": [{"type": "bridge", "ipam": {"type": "whereabouts", "sticky": true, "ipRanges": ranges}}]}),
                "nodeSelector stableMac sticky",
            ),
        ] {
            config["cniVersion"] = "1.0.0".into();
            let keys = own_keys(&Definition::new("ns".into(), "lan".into(), config.to_string()));
            assert_eq!(crate::output::listed(keys, " "), expected, "{config}");
        }
    }
}
