//! The administrator's requests, each repeated until the API server gives a definite answer.

use std::fs::File;
use std::time::Duration;

use braid_testkit::{Cluster, FabricProcess};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::{Soak, kernel};

const PROXY: &str = "http://127.0.0.1:8001";

/// A way to the API server that costs no process for each request.
pub(crate) struct Proxy {
    _process: FabricProcess,
    fabric: File,
    agent: ureq::Agent,
}

pub(crate) struct Reply {
    status: u16,
    body: Value,
    pub(crate) warnings: Vec<String>,
}

impl Proxy {
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let process = cluster.spawn_on_fabric(&["kubectl", "proxy", "--port=8001"]);
        let fabric = File::open(kernel::first_process(cluster, "fabric").join("ns/net")).expect("the fabric is up");
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let config = config.max_idle_connections(64).max_idle_connections_per_host(64);
        Self { _process: process, fabric, agent: config.timeout_global(Some(Duration::from_secs(20))).build().into() }
    }

    pub(crate) fn send(&self, method: &str, path: &str, body: &Value) -> Option<Reply> {
        let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = ureq::http::Request::builder().method(method).uri(format!("{PROXY}{path}"));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = request.header("Content-Type", kind).body(body).expect("a valid request");
        kernel::on_thread(|| {
            setns(&self.fabric, CloneFlags::CLONE_NEWNET).expect("the fabric is entered");
            let mut reply = self.agent.run(request).ok()?;
            let text = reply.body_mut().read_to_string().ok()?;
            let warnings = reply.headers().get_all("Warning").iter().flat_map(|each| each.to_str().map(str::to_owned));
            let (status, body) = (reply.status().as_u16(), serde_json::from_str(&text).ok()?);
            Some(Reply { status, body, warnings: warnings.collect() })
        })
    }
}

impl Soak {
    /// Gives the reply, or `None` if the object is absent or in conflict. A try that got no answer may have been applied.
    pub(crate) fn request(&self, method: &str, path: &str, body: &Value) -> Option<Value> {
        self.wait(&format!("an answer to {method} {path}"), || {
            match self.proxy.send(method, path, body).map(|reply| (reply.status, reply.body)) {
                Some((..300, reply)) => return Some(Some(reply)),
                Some((404 | 409, _)) => return Some(None),
                Some((400 | 422, reply)) => panic!("{method} {path} is invalid: {}", reply["message"]),
                // A server that is starting also refuses what it will allow.
                _ => std::thread::sleep(Duration::from_millis(500)),
            }
            None
        })
    }

    pub(crate) fn get(&self, path: &str) -> Option<Value> {
        self.request("GET", path, &Value::Null)
    }

    pub(crate) fn list(&self, path: &str) -> Vec<Value> {
        let mut list = self.wait(path, || self.get(path));
        serde_json::from_value(list["items"].take()).expect("a list")
    }

    /// Creates an object in place of any namesake with other labels, and returns it.
    pub(crate) fn create(&self, collection: &str, object: &Value) -> Value {
        let path = format!("{collection}/{}", name(object));
        self.wait(&format!("the creation of {path}"), || {
            let found = self.request("POST", collection, object).or_else(|| self.get(&path))?;
            if found["metadata"]["labels"] == object["metadata"]["labels"] {
                return Some(found);
            }
            self.delete(collection, &found, Some(0));
            None
        })
    }

    /// Deletes this very object, and never its successor.
    pub(crate) fn delete(&self, collection: &str, object: &Value, grace: Option<u32>) {
        let options = json!({"gracePeriodSeconds": grace, "preconditions": {"uid": object["metadata"]["uid"]}});
        self.request("DELETE", &format!("{collection}/{}", name(object)), &options);
    }
}

pub(crate) fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().expect("an object has a name")
}
