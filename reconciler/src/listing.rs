//! Reading objects in bounded memory: pages sized by their bytes, and of each object only the fields that matter.

use std::collections::BTreeMap;
use std::time::Duration;

use braid_cluster::{ApiError, Failure, request};
use http_body_util::BodyExt;
use jiff::Timestamp;
use kube::api::{GetParams, ListParams};
use kube::core::{Request, Status};
use kube::{Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

/// The size of page to aim for.
const PAGE_BYTES: usize = 2 << 20;
/// A page that grows past this is dropped, and asked for again with fewer objects.
const MAX_PAGE_BYTES: usize = 6 << 20;
const FIRST_PAGE: usize = 16;
const LONGEST_PAGE: usize = 500;

/// An object's metadata without `managedFields`, which is often most of the object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Meta {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    pub(crate) creation_timestamp: Option<Timestamp>,
    pub(crate) deletion_timestamp: Option<Timestamp>,
    pub(crate) annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub(crate) struct Object<Spec, Status = serde::de::IgnoredAny> {
    pub(crate) metadata: Meta,
    #[serde(default)]
    pub(crate) spec: Spec,
    #[serde(default)]
    pub(crate) status: Status,
}

/// Both fields are required, so that a reply that is not a list cannot pass for an empty one.
#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct Page<T> {
    metadata: PageMeta,
    #[serde(deserialize_with = "Option::deserialize")]
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMeta {
    #[serde(rename = "continue")]
    next: Option<String>,
}

pub(crate) struct Reader {
    pub(crate) client: Client,
    pub(crate) patience: Duration,
    /// Each request in flight is a connection, with its buffers.
    slots: Semaphore,
}

impl Reader {
    pub(crate) fn new(client: Client, patience: Duration) -> Self {
        Self { client, patience, slots: Semaphore::new(8) }
    }

    /// Starts a request once few enough others are in flight.
    pub(crate) async fn in_turn<T>(&self, request: impl Future<Output = T>) -> T {
        let _slot = self.slots.acquire().await;
        request.await
    }

    /// Hands over each `K` of one consistent listing, as a `T`. After an error, conclude nothing from what was absent.
    pub(crate) async fn each<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        mut visit: impl FnMut(T),
    ) -> Result<(), ApiError> {
        let (collection, action) = (Request::new(K::url_path(&(), namespace)), format!("list {}", K::plural(&())));
        let (mut limit, mut next, mut body) = (FIRST_PAGE, None, Vec::new());
        loop {
            let params =
                ListParams { limit: limit.try_into().ok(), continue_token: next.clone(), ..Default::default() };
            let most = if limit == 1 { usize::MAX } else { MAX_PAGE_BYTES };
            let read = self.read::<Page<T>>(collection.list(&params), &mut body, most);
            let Some(page) = request(&action, self.patience, read).await? else {
                limit = limit.div_ceil(4);
                continue;
            };
            page.items.into_iter().flatten().for_each(&mut visit);
            next = page.metadata.next.filter(|token| !token.is_empty());
            if next.is_none() {
                return Ok(());
            }
            limit = (limit * PAGE_BYTES / body.len().max(1)).clamp(1, LONGEST_PAGE);
        }
    }

    /// Reads one `K` as a `T`. `None` if there is none.
    pub(crate) async fn get<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        // Names come from records that anyone with the right may have written, and become part of a URL.
        if !namespace.into_iter().chain([name]).all(braid_ipam::names::is_object_name) {
            return Ok(None);
        }
        let _slot = self.slots.acquire().await;
        let (get, mut body) = (Request::new(K::url_path(&(), namespace)).get(name, &GetParams::default()), Vec::new());
        match request(format!("read {} {name}", K::kind(&())), self.patience, self.read(get, &mut body, usize::MAX))
            .await
        {
            Err(error) if error.failure == Failure::NotFound => Ok(None),
            other => other,
        }
    }

    /// `None` if the reply has more than `most` bytes.
    async fn read<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
        body: &mut Vec<u8>,
        most: usize,
    ) -> kube::Result<Option<T>> {
        let mut response = self.client.send(request.map_err(kube::Error::BuildRequest)?.map(Into::into)).await?;
        body.clear();
        while let Some(frame) = response.body_mut().frame().await {
            body.extend_from_slice(&frame?.into_data().unwrap_or_default());
            if body.len() > most {
                return Ok(None);
            }
        }
        let code = response.status();
        if !code.is_success() {
            let bare = |_| Status::failure(&code.to_string(), "");
            let status = serde_json::from_slice(body).unwrap_or_else(bare);
            return Err(kube::Error::Api(status.with_code(code.as_u16()).boxed()));
        }
        serde_json::from_slice(body).map(Some).map_err(kube::Error::SerdeError)
    }
}
