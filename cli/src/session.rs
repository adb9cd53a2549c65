//! The cluster, found as kubectl finds it.

use std::fmt::Display;
use std::time::Duration;

use braid_cluster::{ApiError, Failure, Pager, Query};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::options::Target;

const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) target: Target,
    pager: Pager,
}

impl Session {
    /// Makes no request.
    pub(crate) async fn open(target: &Target) -> Result<Self> {
        let client = target.connection.client().await?;
        Ok(Self { pager: Pager::new(client.clone(), limit(target, PAGE_TIMEOUT)), client, target: target.clone() })
    }

    /// Awaits one of kube's calls. `action` reads like "read pod web".
    pub(crate) async fn request<T>(
        &self,
        action: impl Display,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        braid_cluster::request(action, limit(&self.target, REQUEST_TIMEOUT), call).await
    }

    /// The namespace for a command about namespaced objects. `None` means all.
    pub(crate) fn namespace(&self) -> Option<&str> {
        let own = Some(self.client.default_namespace()).filter(|name| !name.is_empty()).unwrap_or("default");
        (!self.target.all_namespaces).then(|| self.target.chosen_namespace().unwrap_or(own))
    }

    /// What `keep` makes of each object that `fields` selects. `None` means all namespaces.
    pub(crate) async fn list<K: Resource<DynamicType = ()> + DeserializeOwned, T>(
        &self,
        namespace: Option<&str>,
        fields: &str,
        keep: impl FnMut(K) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        self.list_as::<K, K, T>(namespace, fields, keep).await
    }

    /// Like [`Session::list`], reading each `K` as a `View`. A resource whose CRD is not installed has no objects.
    pub(crate) async fn list_as<K: Resource<DynamicType = ()>, View: DeserializeOwned, T>(
        &self,
        namespace: Option<&str>,
        fields: &str,
        keep: impl FnMut(View) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let query = Query { namespace, fields: Some(fields).filter(|fields| !fields.is_empty()), ..Query::default() };
        self.query::<K, View, T>(query, keep).await
    }

    /// Like [`Session::list`], with a selector of labels.
    pub(crate) async fn list_labelled<K: Resource<DynamicType = ()> + DeserializeOwned, T>(
        &self,
        namespace: Option<&str>,
        labels: &str,
        keep: impl FnMut(K) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let query = Query { namespace, labels: Some(labels).filter(|labels| !labels.is_empty()), ..Query::default() };
        self.query::<K, K, T>(query, keep).await
    }

    async fn query<K: Resource<DynamicType = ()>, View: DeserializeOwned, T>(
        &self,
        query: Query<'_>,
        mut keep: impl FnMut(View) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let mut kept = Vec::new();
        match self.pager.each::<K, View>(query, |object| kept.extend(keep(object))).await {
            Err(error) if error.failure != Failure::NotFound || !K::group(&()).contains('.') => Err(error),
            _ => Ok(kept),
        }
    }

    /// A command for the user to run. It names the same cluster, whichever context is current.
    pub(crate) fn kubectl(&self, arguments: &[&str]) -> String {
        let words = arguments.iter().map(|word| (*word).to_owned()).chain(self.target.connection.flags());
        words.fold("kubectl".to_owned(), |command, word| format!("{command} {}", shell_word(&word)))
    }
}

/// The client enforces `--request-timeout`, and has the better message for it.
fn limit(target: &Target, usual: Duration) -> Duration {
    target.connection.request_timeout().map_or(usual, |timeout| timeout + Duration::from_secs(1))
}

fn shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@,".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_of_a_printed_command_stays_one_word() {
        assert_eq!(["a-b.c/d", "", "a b;$(c)", "it's"].map(shell_word), ["a-b.c/d", "''", "'a b;$(c)'", r"'it'\''s'"]);
    }
}
