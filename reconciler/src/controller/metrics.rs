//! The controller's metrics. Those of the pools are counted when they are read, and only the leader has them.

use std::fmt;
use std::sync::Arc;

use braid_ipam::node::agent::PoolUsage;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Controller;

#[derive(Default)]
pub(super) struct Counters {
    pub(super) leader: Gauge,
    pub(super) mirroring: Gauge,
    pub(super) hint_writes: Counter,
    pub(super) pool_writes: Counter,
    pub(super) failures: Counter,
    pub(super) services: ServiceGauges,
    pub(super) endpoint_slice_writes: Counter,
    pub(super) admission_registered: Gauge,
    pub(super) admission_reviews: Family<[(&'static str, &'static str); 1], Counter>,
}

#[derive(Default)]
pub(super) struct ServiceGauges {
    pub(super) count: Gauge,
    pub(super) with_warnings: Gauge,
    pub(super) endpoints: Gauge,
}

pub(super) fn registry(controller: &Arc<Controller>) -> Registry {
    let mut registry = braid_service::metrics::registry("braid-controller");
    let Counters { leader, mirroring, hint_writes, pool_writes, failures, services, .. } = &controller.metrics;
    let own = registry.sub_registry_with_prefix("braid_controller");
    own.register("leader", "Whether this replica leads", leader.clone());
    own.register("mirroring", "Whether it promises nodes to mirror the IPPools", mirroring.clone());
    own.register("hint_writes", "Hints that it has published", hint_writes.clone());
    own.register("pool_writes", "Writes to an IPPool", pool_writes.clone());
    own.register("failures", "Times that one of its loops began to fail", failures.clone());
    own.register("services", "Services that name an extra network", services.count.clone());
    own.register("services_with_warnings", "Those that have a Warning event in force", services.with_warnings.clone());
    own.register("service_endpoints", "Endpoints in their EndpointSlices", services.endpoints.clone());
    let Counters { endpoint_slice_writes, admission_registered, admission_reviews, .. } = &controller.metrics;
    own.register("endpoint_slice_writes", "Writes to an EndpointSlice", endpoint_slice_writes.clone());
    let help = "Whether the API server has this replica's certificate";
    own.register("admission_registered", help, admission_registered.clone());
    for outcome in ["clean", "warned", "refused"] {
        drop(admission_reviews.get_or_create(&[("outcome", outcome)]));
    }
    own.register("admission_reviews", "Objects that the webhook has checked", admission_reviews.clone());
    registry.register_collector(Box::new(Pools(Arc::clone(controller))));
    let controller = Arc::clone(controller);
    registry.register_collector(Box::new(PoolUsage(move || usage(&controller))));
    registry
}

fn usage(controller: &Controller) -> Vec<(String, u128, u128)> {
    let state = controller.state();
    state.pools.keys().filter_map(|pool| state.usage(pool).map(|[size, used]| (pool.name(), size, used))).collect()
}

struct Pools(Arc<Controller>);

impl Collector for Pools {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let state = self.0.state();
        let help = "Reservations that the leader knows of.";
        let count = i64::try_from(state.reservations.len()).unwrap_or(i64::MAX);
        encoder
            .encode_descriptor("braid_controller_reservations", help, None, MetricType::Gauge)?
            .encode_gauge(&count)?;
        for (name, help, is_size) in [
            ("braid_controller_pool_mirrored", "Whether nodes may leave the pool's entries to the controller.", false),
            ("braid_controller_pool_too_large", "Whether the IPPool has too many entries to be written.", true),
        ] {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (pool, known) in &state.pools {
                let too_large = known.examined.as_ref().is_some_and(|examined| examined.too_large);
                let value = i64::from(if is_size { too_large } else { state.obstacle(pool) == Some(None) });
                gauge.encode_family(&[("pool", pool.name().as_str())])?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Pools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pools")
    }
}
