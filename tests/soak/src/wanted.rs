//! The pods and IPAMClaims that should exist. The soak stands in for their controllers, also after a restore of etcd.

use std::sync::{PoisonError, RwLockReadGuard};

use serde_json::{Value, json};

use crate::api::name;
use crate::pod::PODS;
use crate::vm::CLAIMS;
use crate::{Soak, lock};

/// What was sent to create an object, and what the API server made of it.
pub(crate) struct Wanted {
    collection: &'static str,
    pub(crate) manifest: Value,
    object: Value,
}

impl Soak {
    /// Creates an object, and keeps it until [`Self::discard`].
    pub(crate) fn keep(&self, serial: u64, collection: &'static str, mut manifest: Value) {
        manifest["metadata"]["labels"] = json!({"serial": serial.to_string()});
        let _no_restore = self.no_restore();
        let object = self.create(collection, &manifest);
        lock(&self.wanted).insert(serial, Wanted { collection, manifest, object });
    }

    pub(crate) fn annotate(&self, serial: u64, key: &str, value: &str) {
        let _no_restore = self.no_restore();
        let mut all = lock(&self.wanted);
        let wanted = all.get_mut(&serial).expect("the object is wanted");
        wanted.manifest["metadata"]["annotations"][key] = value.into();
        let (collection, manifest) = (wanted.collection, wanted.manifest.clone());
        drop(all);
        self.write_annotations(collection, &manifest);
    }

    pub(crate) fn discard(&self, serial: u64, grace: Option<u32>) {
        let _no_restore = self.no_restore();
        let wanted = lock(&self.wanted).remove(&serial).expect("an object is deleted once");
        self.delete(wanted.collection, &wanted.object, grace);
    }

    /// Runs `restore`, and then deletes the objects that have come back, and creates or edits those that are lost or old.
    pub(crate) fn keeping_objects(&self, restore: impl FnOnce()) {
        let _restoring = self.restoring.write().unwrap_or_else(PoisonError::into_inner);
        restore();
        let mut all = lock(&self.wanted);
        for collection in [PODS, CLAIMS] {
            for found in self.list(collection) {
                if all.values().all(|wanted| wanted.object["metadata"]["labels"] != found["metadata"]["labels"]) {
                    self.delete(collection, &found, None);
                }
            }
        }
        for Wanted { collection, manifest, object } in all.values_mut() {
            *object = self.create(collection, manifest);
            let mut annotations = manifest["metadata"]["annotations"].as_object().into_iter().flatten();
            if annotations.any(|(key, value)| object["metadata"]["annotations"][key] != *value) {
                self.write_annotations(collection, manifest);
            }
        }
    }

    fn write_annotations(&self, collection: &str, manifest: &Value) {
        let patch = json!({"metadata": {"annotations": manifest["metadata"]["annotations"]}});
        let path = format!("{collection}/{}", name(manifest));
        self.wait(&format!("an edit of {path}"), || self.request("PATCH", &path, &patch));
    }

    fn no_restore(&self) -> RwLockReadGuard<'_, ()> {
        self.restoring.read().unwrap_or_else(PoisonError::into_inner)
    }
}
