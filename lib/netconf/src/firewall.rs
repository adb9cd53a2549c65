//! The config of `firewall`.

use braid_cni::{Error, Result};
use serde::Deserialize;

use crate::config::{Config, choice};
use crate::netfilter::check_name;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Firewall {
    pub backend: String,
    iptables_admin_chain_name: String,
    pub firewalld_zone: String,
    ingress_policy: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    Open,
    /// Pods on other bridges with such a policy cannot reach the pod.
    SameBridge,
    /// Nor can pods on its own bridge.
    Isolated,
}

impl Firewall {
    pub fn policy(&self) -> Result<Policy> {
        let known = [("open", Policy::Open), ("same-bridge", Policy::SameBridge), ("isolated", Policy::Isolated)];
        choice("ingressPolicy", &self.ingress_policy, &known)
    }

    pub fn admin_chain(&self) -> &str {
        if self.iptables_admin_chain_name.is_empty() { "CNI-ADMIN" } else { &self.iptables_admin_chain_name }
    }
}

impl Config for Firewall {
    fn validate(&self) -> Result<()> {
        check_name("iptablesAdminChainName", self.admin_chain())?;
        if self.firewalld_zone.contains('\0') {
            return Err(Error::config("firewalldZone holds a NUL character"));
        }
        self.policy().map(drop)
    }
}
