//! How full the pools are, counted when the metrics are read.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

/// The function gives each pool's name, how many addresses its range can issue, and how many of those are held.
pub struct PoolUsage<F>(pub F);

impl<F: Fn() -> Vec<(String, u128, u128)> + Send + Sync + 'static> Collector for PoolUsage<F> {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let usage = self.0();
        for (name, help, used) in [
            ("braid_whereabouts_pool_size", "Addresses that the pool's range can issue.", false),
            ("braid_whereabouts_pool_used", "Addresses of the pool's range that are held.", true),
        ] {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (pool, size, held) in &usage {
                let value = i64::try_from(if used { *held } else { *size }).unwrap_or(i64::MAX);
                gauge.encode_family(&[("pool", pool.as_str())])?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}

impl<F> fmt::Debug for PoolUsage<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PoolUsage")
    }
}
