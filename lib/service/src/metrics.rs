//! The metrics that every daemon has.

use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Registry, Unit};

/// A registry that holds `braid_build_info{component, version}`.
pub fn registry(component: &'static str) -> Registry {
    let mut registry = Registry::default();
    let labels = vec![("component", component), ("version", braid_host::program::VERSION)];
    registry.register("braid_build", "The running release", Info::new(labels));
    registry
}

type CallLabels = [(&'static str, &'static str); 2];

/// The count and latency of CNI calls. Labels are static strings, which keeps their number bounded.
#[derive(Debug, Clone)]
pub struct Calls(Family<CallLabels, Histogram, fn() -> Histogram>);

impl Calls {
    /// Registers the histogram `PREFIX_call_duration_seconds{verb, outcome}`, from 1 ms to about 2 minutes.
    pub fn register(registry: &mut Registry, prefix: &str) -> Self {
        let calls = Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 18))));
        // Prometheus sees no increase in a series that begins at its first failure.
        for verb in ["ADD", "DEL"] {
            drop(calls.0.get_or_create(&[("verb", verb), ("outcome", "failure")]));
        }
        let name = format!("{prefix}_call_duration");
        registry.register_with_unit(name, "CNI calls by verb and outcome", Unit::Seconds, calls.0.clone());
        calls
    }

    /// Counts one call, with the outcome `success` or `failure`.
    pub fn observe(&self, verb: &'static str, succeeded: bool, took: Duration) {
        let outcome = if succeeded { "success" } else { "failure" };
        self.0.get_or_create(&[("verb", verb), ("outcome", outcome)]).observe(took.as_secs_f64());
    }
}
