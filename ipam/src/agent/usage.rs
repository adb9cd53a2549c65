//! How full the pools are, counted from the index when the metrics are read.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::Allocator;

pub(super) struct Usage(pub(super) Arc<Allocator>);

impl Collector for Usage {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let usage = self.0.usage();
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

impl fmt::Debug for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Usage")
    }
}
