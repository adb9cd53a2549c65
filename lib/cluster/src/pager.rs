//! Reading objects in bounded memory: pages sized by their bytes, and of each object only the fields that matter.

use std::collections::BTreeMap;
use std::time::Duration;

use http_body_util::BodyExt;
use jiff::Timestamp;
use kube::api::{GetParams, ListParams};
use kube::core::{Request, Status};
use kube::{Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::{ApiError, Failure, request};

/// The size of page to aim for.
const PAGE_BYTES: usize = 2 << 20;
/// A page that grows past this is dropped, and asked for again with fewer objects.
const MAX_PAGE_BYTES: usize = 6 << 20;
const FIRST_PAGE_OBJECTS: usize = 16;
const MAX_PAGE_OBJECTS: usize = 500;

/// An object's metadata without `managedFields`, which is often most of the object.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    pub annotations: BTreeMap<String, String>,
}

/// An object of any kind, with only the parts of its spec and status that the caller names.
#[derive(Deserialize)]
pub struct Object<Spec, Status = serde::de::IgnoredAny> {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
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

/// Which objects to list. The default is all of them, in every namespace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query<'a> {
    pub namespace: Option<&'a str>,
    pub labels: Option<&'a str>,
    pub fields: Option<&'a str>,
    /// The objects are known to be small, so that the first page need not be a short one.
    pub small: bool,
    /// A slightly old answer will do, which the API server gives from memory. It comes whole, so few objects must match.
    pub from_cache: bool,
}

impl<'a> Query<'a> {
    /// Every object of one namespace.
    pub fn within(namespace: &'a str) -> Self {
        Self { namespace: Some(namespace), ..Self::default() }
    }
}

/// Lists and reads objects as any type that can be deserialized from them.
pub struct Pager {
    client: Client,
    timeout: Duration,
    /// Each request in flight is a connection, with its buffers.
    slots: Semaphore,
}

impl Pager {
    /// `timeout` is for each request.
    pub fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout, slots: Semaphore::new(8) }
    }

    /// Hands over each `K` of one consistent listing, as a `T`, and returns how many requests that took.
    ///
    /// After an error, conclude nothing from what was absent. A `PartialObjectMeta` as `K` asks for metadata alone.
    pub async fn each<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        query: Query<'_>,
        mut visit: impl FnMut(T),
    ) -> Result<u64, ApiError> {
        let (collection, action) =
            (Request::new(K::url_path(&(), query.namespace)), format!("list {}", K::plural(&())));
        let (label_selector, field_selector) = (query.labels.map(str::to_owned), query.fields.map(str::to_owned));
        let mut params = ListParams { label_selector, field_selector, ..ListParams::default() };
        let (mut limit, mut requests, mut body) =
            (if query.small { MAX_PAGE_OBJECTS } else { FIRST_PAGE_OBJECTS }, 0, Vec::new());
        loop {
            (params.limit, requests) = (limit.try_into().ok(), requests + 1);
            if query.from_cache {
                (params.limit, params.resource_version) = (None, Some("0".to_owned()));
            }
            let list = if K::metadata_api() { collection.list_metadata(&params) } else { collection.list(&params) };
            let max_bytes = if limit == 1 || query.from_cache { usize::MAX } else { MAX_PAGE_BYTES };
            let Some(page) = request(&action, self.timeout, self.read::<Page<T>>(list, &mut body, max_bytes)).await?
            else {
                limit = limit.div_ceil(4);
                continue;
            };
            page.items.into_iter().flatten().for_each(&mut visit);
            params.continue_token = page.metadata.next.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(requests);
            }
            limit = (limit * PAGE_BYTES / body.len().max(1)).clamp(1, MAX_PAGE_OBJECTS);
        }
    }

    /// Reads one `K` as a `T`. `None` if there is none.
    pub async fn get<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        // Names come from records that anyone with the right may have written, and become part of a URL.
        if !namespace.into_iter().chain([name]).all(braid_netconf::whereabouts::names::is_object_name) {
            return Ok(None);
        }
        let _slot = self.slots.acquire().await;
        let (get, mut body) = (Request::new(K::url_path(&(), namespace)).get(name, &GetParams::default()), Vec::new());
        match request(format!("read {} {name}", K::kind(&())), self.timeout, self.read(get, &mut body, usize::MAX))
            .await
        {
            Err(error) if error.failure == Failure::NotFound => Ok(None),
            other => other,
        }
    }

    /// `None` if the reply has more than `max_bytes` bytes.
    async fn read<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
        body: &mut Vec<u8>,
        max_bytes: usize,
    ) -> kube::Result<Option<T>> {
        let mut response = self.client.send(request.map_err(kube::Error::BuildRequest)?.map(Into::into)).await?;
        body.clear();
        while let Some(frame) = response.body_mut().frame().await {
            body.extend_from_slice(&frame?.into_data().unwrap_or_default());
            if body.len() > max_bytes {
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Pod;
    use crate::mock_server::replying;

    fn page(name: &str, padding: usize, next: &str) -> (u16, Value) {
        let pod = json!({"metadata": {"name": name}, "padding": "x".repeat(padding)});
        (200, json!({"metadata": {"continue": next}, "items": [pod]}))
    }

    /// The outcome, the pods that were handed over, and the query of each request.
    async fn list(replies: Vec<(u16, Value)>) -> (Result<u64, Failure>, Vec<String>, Vec<String>) {
        let ((client, uris), mut names) = (replying(replies), Vec::new());
        let pager = Pager::new(client, Duration::from_secs(1));
        let outcome = pager.each::<Pod, Pod>(Query::default(), |pod| names.push(pod.name().to_owned())).await;
        let queries = uris.lock().unwrap().iter().map(|uri| uri.replace("/api/v1/pods?&", "")).collect();
        (outcome.map_err(|error| error.failure), names, queries)
    }

    #[tokio::test(start_paused = true)]
    async fn a_page_is_sized_by_the_one_before_and_one_that_is_too_large_is_requested_again() {
        let replies = vec![page("a", 0, "1"), page("dropped", MAX_PAGE_BYTES, "x"), page("b", PAGE_BYTES * 2, "2")];
        let (outcome, names, queries) = list([replies, vec![page("c", 0, "")]].concat()).await;
        assert_eq!((outcome, names.concat()), (Ok(4), "abc".to_owned()));
        assert_eq!(queries, ["limit=16", "limit=500&continue=1", "limit=125&continue=1", "limit=62&continue=2"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_that_breaks_off_or_is_no_list_is_an_error() {
        assert_eq!(list(vec![page("a", 0, "1")]).await.0, Err(Failure::Unavailable));
        assert_eq!(list(vec![page("a", 0, "1"), (410, json!({}))]).await.0, Err(Failure::Other));
        assert_eq!(list(vec![(200, json!({"metadata": {}}))]).await.0, Err(Failure::Other));
        assert_eq!(list(vec![(200, json!({"metadata": {}, "items": null}))]).await.0, Ok(1));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_404_or_an_impossible_name_means_that_there_is_no_such_object() {
        let (client, uris) = replying(vec![(404, json!({})), (403, json!({}))]);
        let pager = Pager::new(client, Duration::from_secs(1));
        let get = async |name| pager.get::<Pod, Pod>(Some("ns"), name).await.map(|pod| pod.is_some());
        assert_eq!([get("a/b").await, get("absent").await], [Ok(false), Ok(false)]);
        assert_eq!(get("forbidden").await.unwrap_err().failure, Failure::Forbidden);
        assert_eq!(uris.lock().unwrap().len(), 2);
    }
}
