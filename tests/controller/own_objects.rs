//! What the controller's token can do to other programs' Leases and EndpointSlices. The other tests show that it can
//! write its own.

use braid_testkit::wait_until;
use serde_json::json;

use crate::site::{ACCOUNT, API, OWN, Site, install};

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";

#[test]
fn the_controller_cannot_write_another_programs_lease_or_endpoint_slice() {
    let site = Site::new("own-objects");
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{OWN}/leases");
    let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", site.namespace);
    // With Whereabouts its role covers every Lease.
    install(&json!({"whereabouts": {"enabled": true, "namespaceOverride": OWN}}));
    let token = API.pod_token(OWN, ACCOUNT, "node1");
    let is_refused = |method, path: &str, body: &_| {
        let answer = API.request_as(&token, method, &format!("{path}?dryRun=All"), body);
        answer.is_err_and(|refusal| refusal.contains("only its own Leases and EndpointSlices"))
    };
    let slice = json!({"metadata": {"name": "theirs"}, "addressType": "IPv4", "endpoints": []});
    for (path, object) in [(leases, json!({"metadata": {"name": "theirs"}})), (slices, slice)] {
        wait_until("the policy to refuse a create", || is_refused("POST", &path, &object));
        let (mut stored, path) = (API.must("POST", &path, Some(&object)), format!("{path}/theirs"));
        stored["metadata"]["labels"] = json!({MANAGED_BY: "services.braid"});
        wait_until("the policy to refuse an update", || is_refused("PUT", &path, &stored));
        assert!(is_refused("DELETE", &path, &json!({})));
    }
    install(&json!({}));
}
