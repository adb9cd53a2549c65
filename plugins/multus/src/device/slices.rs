//! Finding allocated devices in their driver's ResourceSlices, of which only two attributes of those devices are kept.

use std::collections::BTreeMap;

use braid_cni::{Code, Error, Result};
use serde::Deserialize;

use super::DeviceAddress;

pub(super) const DEVICE_ID: &str = "k8s.cni.cncf.io/deviceID";
pub(super) const RESOURCE_NAME: &str = "k8s.cni.cncf.io/resourceName";
/// An attribute without a domain is in that of its driver's name.
const ATTRIBUTE_DOMAIN: &str = "k8s.cni.cncf.io";

/// A ResourceSlice. Its nodes are not read: the scheduler has already found the device to be within the pod's reach.
#[derive(Deserialize)]
pub(crate) struct Slice {
    spec: SliceSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SliceSpec {
    driver: String,
    pool: PoolVersion,
    devices: Option<Vec<SliceDevice>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PoolVersion {
    name: String,
    generation: i64,
    resource_slice_count: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SliceDevice {
    name: String,
    attributes: SliceAttributes,
}

#[derive(Default, Deserialize)]
struct SliceAttributes {
    #[serde(rename = "k8s.cni.cncf.io/deviceID")]
    device_id: Option<Attribute>,
    #[serde(rename = "k8s.cni.cncf.io/resourceName")]
    resource_name: Option<Attribute>,
    #[serde(rename = "deviceID")]
    drivers_device_id: Option<Attribute>,
    #[serde(rename = "resourceName")]
    drivers_resource_name: Option<Attribute>,
}

#[derive(Deserialize)]
struct Attribute {
    string: Option<String>,
}

#[derive(Debug)]
pub(super) struct Attributes {
    pub(super) device_id: Option<String>,
    pub(super) resource_name: Option<String>,
}

/// One driver's pools that hold the devices which are looked for, by name.
#[derive(Default)]
pub(crate) struct Pools(BTreeMap<String, Pool>);

/// A pool's highest generation so far. The slices of the others are out of date.
#[derive(Default)]
struct Pool {
    generation: Option<i64>,
    slices_seen: i64,
    slice_count: i64,
    devices: BTreeMap<String, Option<Attributes>>,
}

impl Pools {
    pub(super) fn look_for(&mut self, address: &DeviceAddress) {
        self.0.entry(address.pool.clone()).or_default().devices.insert(address.device.clone(), None);
    }

    /// Forgets what a listing that broke off has shown.
    pub(crate) fn reset(&mut self) {
        self.0.values_mut().for_each(|pool| pool.begin(None));
    }

    pub(crate) fn note(&mut self, Slice { spec }: Slice) {
        let generation = Some(spec.pool.generation);
        let Some(pool) = self.0.get_mut(&spec.pool.name).filter(|pool| pool.generation <= generation) else { return };
        if pool.generation < generation {
            pool.begin(generation);
        }
        (pool.slices_seen, pool.slice_count) = (pool.slices_seen + 1, spec.pool.resource_slice_count);
        let text = |qualified: Option<Attribute>, drivers: Option<Attribute>| {
            qualified.or(drivers.filter(|_| spec.driver == ATTRIBUTE_DOMAIN))?.string.filter(|text| !text.is_empty())
        };
        for SliceDevice { name, attributes } in spec.devices.into_iter().flatten() {
            if let Some(found) = pool.devices.get_mut(&name) {
                *found = Some(Attributes {
                    device_id: text(attributes.device_id, attributes.drivers_device_id),
                    resource_name: text(attributes.resource_name, attributes.drivers_resource_name),
                });
            }
        }
    }

    /// A device in the highest generation is valid even while others of that generation's slices are still to come.
    pub(super) fn find(&self, address: &DeviceAddress) -> Result<&Attributes> {
        let DeviceAddress { driver, pool: name, device } = address;
        let unpublished = |what: String| {
            let message = format!("DRA driver {driver} has published {what} of pool {name}; it may be restarting");
            Error::new(Code::TRY_AGAIN, message)
        };
        let pool = self.0.get(name).filter(|pool| pool.generation.is_some());
        let pool = pool.ok_or_else(|| unpublished("no ResourceSlice".to_owned()))?;
        pool.devices.get(device).and_then(Option::as_ref).ok_or_else(|| {
            if pool.slices_seen < pool.slice_count {
                return unpublished(format!("{} of the {} ResourceSlices", pool.slices_seen, pool.slice_count));
            }
            Error::other(format!("DRA driver {driver} no longer has device {device} in pool {name}"))
        })
    }
}

impl Pool {
    fn begin(&mut self, generation: Option<i64>) {
        (self.generation, self.slices_seen) = (generation, 0);
        self.devices.values_mut().for_each(|found| *found = None);
    }
}
