//! The stored form of a record's [`Network`]. Keys may be added, but never changed.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Network, Range, Storage};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredNetwork {
    name: String,
    network_name: String,
    ranges: Vec<StoredRange>,
    storage: StoredStorage,
    /// `auto` is `pool` with this set, so that release 0.1.0 can read the record after a rollback.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    auto: bool,
    slice_length: Option<u8>,
    sticky: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredStorage {
    Pool,
    PerAddress,
    PoolOnly,
}

#[derive(Serialize, Deserialize)]
struct StoredRange {
    subnet: IpNet,
    first: IpAddr,
    last: IpAddr,
    excluded: Vec<IpNet>,
}

pub(super) fn serialize<S: Serializer>(network: &Network, serializer: S) -> Result<S::Ok, S::Error> {
    let Network { name, network_name, ranges, storage, slice_length, sticky } = network.clone();
    let range = |range: &Range| {
        let (first, last) = range.bounds();
        StoredRange { subnet: range.subnet(), first, last, excluded: range.excluded().to_vec() }
    };
    let (ranges, auto) = (ranges.iter().map(range).collect(), storage == Storage::Auto);
    let storage = match storage {
        Storage::Auto | Storage::Pool => StoredStorage::Pool,
        Storage::PerAddress => StoredStorage::PerAddress,
        Storage::PoolOnly => StoredStorage::PoolOnly,
    };
    StoredNetwork { name, network_name, ranges, storage, auto, slice_length, sticky }.serialize(serializer)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Network, D::Error> {
    let StoredNetwork { name, network_name, ranges, storage, auto, slice_length, sticky } =
        StoredNetwork::deserialize(deserializer)?;
    let range = |StoredRange { subnet, first, last, excluded }| Range::new(subnet, Some(first), Some(last), excluded);
    let ranges =
        ranges.into_iter().map(range).collect::<Option<_>>().ok_or_else(|| D::Error::custom("an empty subnet"))?;
    let storage = match storage {
        StoredStorage::Pool if auto => Storage::Auto,
        StoredStorage::Pool => Storage::Pool,
        StoredStorage::PerAddress => Storage::PerAddress,
        StoredStorage::PoolOnly => Storage::PoolOnly,
    };
    Ok(Network { name, network_name, ranges, storage, slice_length, sticky })
}
