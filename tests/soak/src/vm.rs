//! A stand-in for KubeVirt: IPAMClaims, and pods that name them as a virtual machine's do. No guest runs.

use serde_json::json;

use crate::pod::Tag;
use crate::{Network, Pod, Soak};

pub(crate) const CLAIMS: &str = "/apis/k8s.cni.cncf.io/v1alpha1/namespaces/default/ipamclaims";

impl Soak {
    /// Gives the claim's number.
    pub fn create_claim(&self) -> u64 {
        let claim = self.next_serial();
        let manifest = json!({"apiVersion": "k8s.cni.cncf.io/v1alpha1", "kind": "IPAMClaim",
            "metadata": {"name": format!("vm-{claim}")}, "spec": {"network": Network::Claimed.name(), "interface": ""}});
        self.keep(claim, CLAIMS, manifest);
        claim
    }

    /// Creates a pod that names the claim, without waiting for it. All of a claim's pods have one MAC address.
    pub fn create_launcher(&self, claim: u64, node: &'static str, is_migration_target: bool) -> Pod {
        let tag = self.tag("", &[Network::Claimed]);
        let name = format!("vm-{claim}-{}", tag.serial);
        self.create_pod_with(Tag { name, claim: Some(claim), is_migration_target, ..tag }, node, |manifest| {
            if is_migration_target {
                manifest["metadata"]["annotations"]["kubevirt.io/migrationJobName"] = "migration".into();
            }
        })
    }

    /// Says that the guest has arrived, and waits until the target has announced it.
    pub fn end_migration(&self, target: &Pod) {
        self.checker.expectations().arrived.insert(target.tag.serial);
        self.annotate(target.tag.serial, "kubevirt.io/migration-target-ready-timestamp", "2020-01-01T00:00:00Z");
        self.wait(&format!("the migration's target {} to be heard", target.tag.name), || {
            self.checker.whole(target.tag.serial)?.frames_sent(Network::Claimed.name()).filter(|frames| *frames > 0)
        });
    }
}
