//! The table of the reference plugins, and what can be asked of any of their configs.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use braid_cni::{Finding, json};
use serde_json::Value;

use crate::config::Config;
use crate::{
    bandwidth, bond, bridge, dummy, firewall, flannel, host_device, host_local, ipvlan, loopback, macvlan, portmap,
    ptp, sbr, static_ipam, tap, tuning, vlan, vrf,
};

type Lint = fn(&Value, &mut Vec<Finding>);

const PLUGINS: [(&str, Lint); 19] = [
    ("bandwidth", lint_as::<bandwidth::Bandwidth>),
    ("bond", lint_as::<bond::Bond>),
    ("bridge", lint_as::<bridge::Bridge>),
    ("dummy", lint_as::<dummy::Dummy>),
    ("firewall", lint_as::<firewall::Firewall>),
    ("flannel", lint_as::<flannel::Flannel>),
    ("host-device", lint_as::<host_device::HostDevice>),
    ("host-local", lint_as::<host_local::HostLocalConfig>),
    ("ipvlan", lint_as::<ipvlan::Ipvlan>),
    ("loopback", lint_as::<loopback::Loopback>),
    ("macvlan", lint_as::<macvlan::Macvlan>),
    ("portmap", lint_as::<portmap::Portmap>),
    ("ptp", lint_as::<ptp::Ptp>),
    ("sbr", lint_as::<sbr::Sbr>),
    ("static", lint_as::<static_ipam::StaticConfig>),
    ("tap", lint_as::<tap::Tap>),
    ("tuning", lint_as::<tuning::Tuning>),
    ("vlan", lint_as::<vlan::Vlan>),
    ("vrf", lint_as::<vrf::Vrf>),
];

/// The values of `type` and `ipam.type` that the `cni-plugins` executable implements.
pub fn reference_plugin_names() -> impl Iterator<Item = &'static str> {
    PLUGINS.iter().map(|(name, _)| *name)
}

/// Checks one plugin's config, and its `ipam` section. Other types than the reference plugins' draw no findings.
pub(crate) fn lint(config: &Value) -> Vec<Finding> {
    let member = |value: &Value, key| value.as_object().and_then(|object| json::get(object, key)).cloned();
    let kind = member(config, "type");
    // flannel's section is only the start of its delegate's.
    let ipam = member(config, "ipam").filter(|_| kind.as_ref().is_none_or(|kind| kind != flannel::TYPE));
    let types = [kind, ipam.and_then(|ipam| member(&ipam, "type"))];
    let mut findings = Vec::new();
    for kind in types.iter().flatten() {
        PLUGINS.iter().filter(|(name, _)| kind == name).for_each(|(_, lint)| lint(config, &mut findings));
    }
    findings
}

fn lint_as<C: Config>(config: &Value, findings: &mut Vec<Finding>) {
    let outcome = json::decode_noting::<C>(config, "", findings).and_then(|config| config.validate());
    findings.extend(outcome.err().map(Finding::from));
}

/// The runs of addresses that a plugin's `ipam` section gives out, if it is a valid one of host-local or static.
pub fn issued_addresses(config: &Value) -> Vec<RangeInclusive<IpAddr>> {
    let kind = config.as_object().and_then(|plugin| json::get(json::get(plugin, "ipam")?.as_object()?, "type"));
    match kind.and_then(Value::as_str) {
        Some("host-local") => json::decode(config).map(|config: host_local::HostLocalConfig| config.issued()),
        Some("static") => json::decode(config).map(|config: static_ipam::StaticConfig| config.issued()),
        _ => Ok(Vec::new()),
    }
    .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use braid_cni::Severity;
    use serde_json::json;

    use super::*;

    #[test]
    fn lint_reports_a_misspelt_key_and_a_bad_ipam_section_together() {
        let findings =
            lint(&json!({"type": "macvlan", "mastr": "eth1", "ipam": {"type": "host-local", "subnet": "10.0.0.1/24"}}));
        assert_eq!(findings.iter().map(|f| f.severity).collect::<Vec<_>>(), [Severity::Warning, Severity::Error]);
        assert!(findings[0].message.contains("did you mean \"master\""), "{findings:?}");
        assert!(findings[1].message.contains("10.0.0.0/24"), "{findings:?}");
    }

    #[test]
    fn lint_accepts_what_the_runtime_will_fill_in_and_other_peoples_plugins() {
        for config in [
            json!({"type": "host-device", "ipam": {"type": "static"}}),
            json!({"type": "ptp", "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}}),
            json!({"type": "calico", "mtu": "auto"}),
        ] {
            assert_eq!(lint(&config), [], "{config}");
        }
    }
}
