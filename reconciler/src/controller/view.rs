//! Trimmed views of Kubernetes' own kinds, for the loops that need a few fields of many objects.

/// Makes a type with a field `metadata` stand for one of k8s-openapi's, so that `kube::Api` can read it.
macro_rules! view_of {
    ($view:ident, $kind:ty) => {
        impl k8s_openapi::Resource for $view {
            const API_VERSION: &'static str = <$kind as k8s_openapi::Resource>::API_VERSION;
            const GROUP: &'static str = <$kind as k8s_openapi::Resource>::GROUP;
            const KIND: &'static str = <$kind as k8s_openapi::Resource>::KIND;
            const VERSION: &'static str = <$kind as k8s_openapi::Resource>::VERSION;
            const URL_PATH_SEGMENT: &'static str = <$kind as k8s_openapi::Resource>::URL_PATH_SEGMENT;
            type Scope = <$kind as k8s_openapi::Resource>::Scope;
        }

        impl k8s_openapi::Metadata for $view {
            type Ty = kube::core::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
pub(super) use view_of;

/// An object's namespace and name.
pub(super) type Key = (String, String);

pub(super) fn key_of(metadata: &kube::core::ObjectMeta) -> Key {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}
