//! How the controller's loops index objects.

/// An object's namespace and name.
pub(super) type Key = (String, String);

pub(super) fn key_of(metadata: &kube::core::ObjectMeta) -> Key {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}
