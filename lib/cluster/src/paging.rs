//! Listing in bounded memory.

use std::fmt::Debug;
use std::time::Duration;

use kube::api::ListParams;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use crate::{ApiError, request};

const PAGE_SIZE: u32 = 500;
const PAGE_PATIENCE: Duration = Duration::from_secs(60);

/// Hands over each object of one consistent listing, a page at a time, and returns the listing's resource version.
///
/// After an error the caller has seen only a part, and must conclude nothing from what was absent.
pub async fn for_each<K>(api: &Api<K>, selection: ListParams, mut visit: impl FnMut(K)) -> Result<String, ApiError>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let mut page_request = ListParams { limit: selection.limit.or(Some(PAGE_SIZE)), ..selection };
    loop {
        let page = request(format!("list {}", K::plural(&())), PAGE_PATIENCE, api.list(&page_request)).await?;
        page.items.into_iter().for_each(&mut visit);
        page_request.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if page_request.continue_token.is_none() {
            return Ok(page.metadata.resource_version.unwrap_or_default());
        }
    }
}
