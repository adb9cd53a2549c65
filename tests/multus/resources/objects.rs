//! What a DRA driver, the scheduler and the claim controller would write, none of which runs here.

use braid_testkit::text;
use serde_json::{Value, json};

use crate::node::{API, NETWORKS, Node, Pod};

pub const VF: &str = "lab.test/vf";
pub const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";

/// A device of [`VF`], whose id is `id-NAME`.
pub fn vf(name: &str) -> Value {
    device(name, VF, &format!("id-{name}"))
}

pub fn device(name: &str, resource: &str, id: &str) -> Value {
    json!({"name": name, "attributes":
        {"k8s.cni.cncf.io/deviceID": {"string": id}, "k8s.cni.cncf.io/resourceName": {"string": resource}}})
}

/// The keys of a pod's spec that name existing claims, each under its own name.
pub fn claiming(claims: &[&str]) -> Value {
    json!({"resourceClaims": Value::from_iter(claims.iter().map(|name| json!({"name": name, "resourceClaimName": name})))})
}

pub fn limited(limits: Value) -> Value {
    json!({"containers": [{"name": "main", "image": "none", "resources": {"limits": limits}}]})
}

/// `base` with each of `keys` replaced.
pub fn with(mut base: Value, keys: Value) -> Value {
    base.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    base
}

pub fn set_status(path: &str, status: Value) {
    API.must("PATCH", &format!("{path}/status"), Some(&json!({"status": status})));
}

impl Node {
    /// A driver that no other test has.
    pub fn driver(&self) -> String {
        format!("{}.lab.test", self.name)
    }

    pub fn set_resource(&self, network: &str, resource: &str) {
        let annotations = json!({"k8s.v1.cni.cncf.io/resourceName": resource});
        API.must("PATCH", &self.network_path(network), Some(&json!({"metadata": {"annotations": annotations}})));
    }

    /// Networks of one resource, whose plugin is the stand-in `recorder`.
    pub fn device_networks(&self, resource: &str, names: &[&str]) {
        let config = with(self.stand_in("recorder"), json!({"capabilities": {"deviceID": true}}));
        for name in names {
            self.network(name, &config);
            self.set_resource(name, resource);
        }
    }

    /// Publishes a slice and returns its path. Unless `keys` say otherwise, it is the whole of this node's pool `main`.
    pub fn publish(&self, name: &str, devices: &[Value], keys: Value) -> String {
        let pool = json!({"name": "main", "generation": 1, "resourceSliceCount": 1});
        let spec =
            with(json!({"driver": self.driver(), "nodeName": self.name, "pool": pool, "devices": devices}), keys);
        let name = format!("{}-{name}", self.name);
        API.must("POST", SLICES, Some(&json!({"metadata": {"name": name}, "spec": spec})));
        format!("{SLICES}/{name}")
    }

    /// An allocation's result, from the pool `main`.
    pub fn result(&self, request: &str, device: &str) -> Value {
        json!({"request": request, "driver": self.driver(), "pool": "main", "device": device})
    }

    /// Creates a claim with a request for each of `results`, allocates it and returns its path.
    pub fn claim(&self, name: &str, results: &[Value]) -> String {
        let request = |result: &Value| match text(&result["request"]).split_once('/') {
            Some((name, sub)) => json!({"name": name, "firstAvailable": [{"name": sub, "deviceClassName": "any"}]}),
            None => json!({"name": result["request"], "exactly": {"deviceClassName": "any"}}),
        };
        let mut requests: Vec<_> = results.iter().map(request).collect();
        requests.dedup();
        let claims = format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims", self.name);
        API.must(
            "POST",
            &claims,
            Some(&json!({"metadata": {"name": name}, "spec": {"devices": {"requests": requests}}})),
        );
        let path = format!("{claims}/{name}");
        if !results.is_empty() {
            set_status(&path, json!({"allocation": {"devices": {"results": results}}}));
        }
        path
    }

    /// A pod with `keys` in its spec.
    pub fn pod_with(&self, name: &str, networks: &str, keys: Value) -> Pod {
        let (annotations, spec) =
            (json!({NETWORKS: networks}), with(limited(json!({})), json!({"nodeName": self.name})));
        let object = json!({"metadata": {"name": name, "annotations": annotations}, "spec": with(spec, keys)});
        let object = API.must("POST", &format!("/api/v1/namespaces/{}/pods", self.name), Some(&object));
        self.sandbox(name, text(&object["metadata"]["uid"]), &annotations)
    }

    /// What the stand-ins were given for `verb` in a pod, each as `INTERFACE=ID`.
    pub fn given(&self, pod: &Pod, verb: &str) -> String {
        let calls = self.calls().into_iter().filter(|call| call["sandbox"] == *pod.id && call["verb"] == verb);
        let describe = |call: Value| {
            assert_eq!(call["input"]["pciBusID"], call["input"]["deviceID"]);
            format!("{}={}", text(&call["ifname"]), call["input"]["deviceID"].as_str().unwrap_or("none"))
        };
        calls.map(describe).collect::<Vec<_>>().join(" ")
    }

    /// The devices of an ADD that must succeed.
    #[track_caller]
    pub fn added(&self, pod: &Pod) -> String {
        pod.cni.add();
        self.given(pod, "ADD")
    }

    /// An ADD that must fail, with this code and each of `parts` in its message, before any plugin runs.
    #[track_caller]
    pub fn refuses(&self, pod: &Pod, code: u64, parts: &[&str]) {
        let error = pod.cni.must_fail("ADD");
        assert!(parts.iter().all(|part| error.msg.contains(part)), "{}", error.msg);
        assert_eq!(error.code, code, "{}", error.msg);
        assert_eq!((self.given(pod, "ADD"), pod.sandbox.links().len()), (String::new(), 0));
    }
}
