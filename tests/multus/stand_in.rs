//! Stand-in plugins, for what real ones cannot be made to do on demand: fail, hang, and show what they were given.

use braid_testkit::{wait_for, wait_until};
use serde_json::{Value, json};

use crate::node::Node;

impl Node {
    /// Installs a stand-in as the plugin `kind`, and returns a config for it.
    pub fn stand_in(&self, kind: &str) -> Value {
        self.host.write(&format!("/opt/cni/bin/{kind}"), include_str!("fixtures/stand-in.sh"));
        json!({"cniVersion": "1.1.0", "type": kind})
    }

    /// A network and its one stand-in plugin, both called `name`.
    pub fn stand_in_network(&self, name: &str) {
        self.network(name, &self.stand_in(name));
    }

    /// Tells a stand-in how to behave, by a name such as `KIND.ADD.hangs` or `KIND.result`.
    pub fn set_behaviour(&self, name: &str, content: impl ToString) {
        self.host.write(&format!("/run/stand-in/{name}"), content.to_string());
    }

    pub fn clear_behaviour(&self, name: &str) {
        std::fs::remove_file(self.host.path(format!("/run/stand-in/{name}"))).unwrap();
    }

    pub fn calls(&self) -> Vec<Value> {
        let log = self.host.read("/run/stand-in/calls").unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The calls so far, each as `plugin VERB`.
    pub fn history(&self) -> String {
        let word = |call: &Value| format!("{} {}", call["plugin"].as_str().unwrap(), call["verb"].as_str().unwrap());
        self.calls().iter().map(word).collect::<Vec<_>>().join(", ")
    }

    /// Waits for a call, and returns the latest such.
    pub fn call(&self, kind: &str, verb: &str) -> Value {
        let is_meant = |call: &Value| call["plugin"] == kind && call["verb"] == verb;
        wait_for(&format!("{verb} of {kind}"), || self.calls().into_iter().rfind(is_meant))
    }
}

/// Waits until the process that served `call` has ended.
pub fn wait_until_gone(call: &Value) {
    let state = || std::fs::read_to_string(format!("/proc/{}/stat", call["pid"]));
    wait_until("the plugin to end", || state().map_or(true, |stat| stat.contains(") Z ")));
}
