//! `keepClusterRoutes`: the routes and rules that keep a pod in its cluster when another network has its default route.
//!
//! - The main table gets a route to each of the cluster's ranges, through the primary's gateway.
//! - The primary and each network with the key get a table with their link's routes, and a rule that selects it by
//!   source address. Replies then leave where their requests came in, which also satisfies a strict `rp_filter`.
//! - A table that no rule selects keeps a copy of every default route, so that an unplug can put them back.
//!
//! All of that state is in the pod's namespace and ends with it, so DEL has nothing to undo.

mod plan;
pub(crate) mod ranges;

use braid_netlink::{MAIN_TABLE, Netlink, Result, Route};
use ipnet::IpNet;

pub(crate) use self::plan::{Interface, Role};
use self::plan::{RULE_PRIORITY, SAVED_DEFAULTS_TABLE};

/// Copies the default routes aside, before `default-route` or a later plugin removes any.
pub(crate) fn save_default_routes(pod: &Netlink) -> Result<()> {
    save(pod, &pod.all_routes()?).map(drop)
}

/// Makes the pod's tables and rules what `interfaces` need, and returns the default routes that it took from the primary.
/// Without `ranges`, the routes to the cluster's ranges stay as they are.
pub(crate) fn apply(pod: &Netlink, interfaces: &[Interface], ranges: Option<&[IpNet]>) -> Result<Vec<Route>> {
    let mut routes = pod.all_routes()?;
    routes.extend(save(pod, &routes)?);
    let rules = pod.rules()?;
    let routed = plan::source_routed(interfaces, &rules);

    let tables: Vec<_> = routed.iter().flat_map(|interface| plan::source_table(interface, &routes)).collect();
    converge(pod, &routes, plan::is_in_source_table, &tables)?;
    converge_rules(pod, &rules, &routed)?;
    if let Some((primary, ranges)) = interfaces.iter().find(|each| each.role == Role::Primary).zip(ranges) {
        converge(pod, &routes, plan::is_range_route, &plan::range_routes(primary, ranges, &routes))?;
    }
    let displaced = plan::displaced_default_routes(interfaces, &routes);
    displaced.iter().try_for_each(|route| pod.delete_route(route))?;
    Ok(displaced)
}

/// Changes only the routes to the cluster's ranges, and only in a pod that has had [`apply`].
pub(crate) fn update_ranges(pod: &Netlink, primary: &Interface, ranges: &[IpNet]) -> Result<()> {
    let routes = pod.all_routes()?;
    if !routes.iter().any(plan::is_in_source_table) {
        return Ok(());
    }
    converge(pod, &routes, plan::is_range_route, &plan::range_routes(primary, ranges, &routes))
}

/// Names a rule, a table or a route that [`apply`] made and the pod no longer has.
pub(crate) fn find_missing(pod: &Netlink, interfaces: &[Interface], ranges: &[IpNet]) -> Result<Option<String>> {
    let (routes, rules) = (pod.all_routes()?, pod.rules()?);
    for interface in plan::source_routed(interfaces, &rules) {
        for (source, table) in plan::source_rules(interface) {
            if !rules.iter().any(|rule| (rule.source, rule.table) == (Some(source), table)) {
                return Ok(Some(format!("the rule from {} to table {table}", source.addr())));
            }
            // Single routes are not compared, since the pod may have added its own to the main table.
            let is_for_source = |route: &Route| route.table == table && plan::is_of_family(route, source.addr());
            if plan::source_table(interface, &routes).iter().any(is_for_source) && !routes.iter().any(is_for_source) {
                return Ok(Some(format!("table {table} for {}", source.addr())));
            }
        }
    }
    let primary = interfaces.iter().find(|each| each.role == Role::Primary);
    let wanted = primary.map(|primary| plan::range_routes(primary, ranges, &routes)).unwrap_or_default();
    let is_present = |wanted: &Route| {
        routes.iter().any(|route| plan::is_range_route(route) && route.destination == wanted.destination)
    };
    Ok(wanted.iter().find(|route| !is_present(route)).map(|route| format!("the route to {route}")))
}

/// Puts back the default routes that none of the remaining `interfaces` stands in the way of, and returns them.
pub(crate) fn restore_default_routes(pod: &Netlink, interfaces: &[Interface]) -> Result<Vec<Route>> {
    let restored = plan::restored_default_routes(interfaces, &pod.all_routes()?);
    // Behind those that were added since, which is where they would be had they never left.
    restored.iter().try_for_each(|route| pod.append_route(route))?;
    Ok(restored)
}

/// Removes every route and rule that this module has made.
pub(crate) fn remove(pod: &Netlink) -> Result<()> {
    converge_rules(pod, &pod.rules()?, &[])?;
    let is_ours = |route: &Route| {
        route.table == SAVED_DEFAULTS_TABLE || plan::is_in_source_table(route) || plan::is_range_route(route)
    };
    converge(pod, &pod.all_routes()?, is_ours, &[])
}

fn save(pod: &Netlink, routes: &[Route]) -> Result<Vec<Route>> {
    let mut added = Vec::new();
    let defaults = routes.iter().filter(|route| route.table == MAIN_TABLE && route.is_default());
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = defaults.partition(|route| route.destination.addr().is_ipv4());
    // This keeps their order: IPv4 puts a new route in front of its equals, and IPv6 behind them.
    for route in ipv4.into_iter().rev().chain(ipv6) {
        let copy = Route { table: SAVED_DEFAULTS_TABLE, ..route.clone() };
        if !routes.iter().any(|other| plan::is_same_path(other, &copy)) {
            pod.add_route(&copy)?;
            added.push(copy);
        }
    }
    Ok(added)
}

/// Turns those of `routes` that are `managed` into `wanted`.
fn converge(pod: &Netlink, routes: &[Route], managed: impl Fn(&Route) -> bool, wanted: &[Route]) -> Result<()> {
    let mut outdated = routes.iter().filter(|route| managed(route) && !wanted.contains(route));
    outdated.try_for_each(|route| pod.delete_route(route))?;
    wanted.iter().filter(|route| !routes.contains(route)).try_for_each(|route| pod.add_route(route))
}

fn converge_rules(pod: &Netlink, rules: &[braid_netlink::Rule], routed: &[&Interface]) -> Result<()> {
    let existing: Vec<_> = rules
        .iter()
        .filter(|rule| plan::is_own_rule(rule))
        .filter_map(|rule| Some((rule.source?, rule.table)))
        .collect();
    let wanted: Vec<_> = routed.iter().flat_map(|interface| plan::source_rules(interface)).collect();
    for (source, table) in existing.iter().filter(|rule| !wanted.contains(rule)) {
        pod.delete_rule(*source, *table)?;
    }
    for (source, table) in wanted.iter().filter(|rule| !existing.contains(rule)) {
        pod.add_rule_with_priority(*source, *table, RULE_PRIORITY)?;
    }
    Ok(())
}
