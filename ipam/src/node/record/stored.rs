//! The stored form of a record's [`Network`]. Keys may be added, but never changed.

use std::collections::BTreeMap;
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
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    by_ordinal: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    detect_conflicts: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredStorage {
    Pool,
    PerAddress,
    PoolOnly,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredRange {
    subnet: IpNet,
    first: IpAddr,
    last: IpAddr,
    excluded: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    node_selector: BTreeMap<String, String>,
}

pub(super) fn serialize<S: Serializer>(network: &Network, serializer: S) -> Result<S::Ok, S::Error> {
    let Network { name, network_name, ranges, storage, slice_length, sticky, by_ordinal, detect_conflicts } =
        network.clone();
    let range = |range: &Range| {
        let (first, last) = range.bounds();
        let (excluded, node_selector) = (range.excluded().to_vec(), range.node_selector().clone());
        StoredRange { subnet: range.subnet(), first, last, excluded, node_selector }
    };
    let (ranges, auto) = (ranges.iter().map(range).collect(), storage == Storage::Auto);
    let storage = match storage {
        Storage::Auto | Storage::Pool => StoredStorage::Pool,
        Storage::PerAddress => StoredStorage::PerAddress,
        Storage::PoolOnly => StoredStorage::PoolOnly,
    };
    StoredNetwork { name, network_name, ranges, storage, auto, slice_length, sticky, by_ordinal, detect_conflicts }
        .serialize(serializer)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Network, D::Error> {
    let StoredNetwork { name, network_name, ranges, storage, auto, slice_length, sticky, by_ordinal, detect_conflicts } =
        StoredNetwork::deserialize(deserializer)?;
    let range = |StoredRange { subnet, first, last, excluded, node_selector }| {
        Some(Range::new(subnet, Some(first), Some(last), excluded)?.on_nodes(node_selector))
    };
    let ranges =
        ranges.into_iter().map(range).collect::<Option<_>>().ok_or_else(|| D::Error::custom("an empty subnet"))?;
    let storage = match storage {
        StoredStorage::Pool if auto => Storage::Auto,
        StoredStorage::Pool => Storage::Pool,
        StoredStorage::PerAddress => Storage::PerAddress,
        StoredStorage::PoolOnly => Storage::PoolOnly,
    };
    Ok(Network { name, network_name, ranges, storage, slice_length, sticky, by_ordinal, detect_conflicts })
}
