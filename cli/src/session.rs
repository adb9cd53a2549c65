//! The cluster, found as kubectl finds it.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use braid_cluster::{ApiError, Failure, Pager, Query};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config, Resource};
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::options::Target;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) target: Target,
    pager: Pager,
}

impl Session {
    /// Makes no request.
    pub(crate) async fn open(target: &Target) -> Result<Self> {
        let mut config = match kubeconfig(target)? {
            Some(file) => in_context(file, target.context.clone()).await?,
            None => Config::incluster().ok().filter(|_| target.context.is_none()).ok_or_else(|| {
                Error::Kubeconfig("there is no kubeconfig; set KUBECONFIG, or pass --kubeconfig".to_owned())
            })?,
        };
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.default_retry = false;
        let client = Client::try_from(config).map(braid_cluster::with_limits);
        let client = client.map_err(|error| Error::Kubeconfig(format!("the kubeconfig cannot be used: {error}")))?;
        Ok(Self { pager: Pager::new(client.clone(), PAGE_TIMEOUT), client, target: target.clone() })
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
        mut keep: impl FnMut(View) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let query = Query { namespace, fields: Some(fields).filter(|fields| !fields.is_empty()), ..Query::default() };
        let mut kept = Vec::new();
        match self.pager.each::<K, View>(query, |object| kept.extend(keep(object))).await {
            Err(error) if error.failure != Failure::NotFound || !K::group(&()).contains('.') => Err(error),
            _ => Ok(kept),
        }
    }

    /// A command for the user to run. It names the same cluster, whichever context is current.
    pub(crate) fn kubectl(&self, arguments: &[&str]) -> String {
        let kubeconfig = self.target.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display()));
        let flags = kubeconfig.chain(self.target.context.iter().map(|name| format!("--context={name}")));
        let words = arguments.iter().map(|word| (*word).to_owned()).chain(flags);
        words.fold("kubectl".to_owned(), |command, word| format!("{command} {}", shell_word(&word)))
    }
}

/// The merged files, if there are any. Only a file that the flag names has to exist.
pub(crate) fn kubeconfig(target: &Target) -> Result<Option<Kubeconfig>> {
    let paths: Vec<PathBuf> = match (&target.kubeconfig, std::env::var_os("KUBECONFIG")) {
        (Some(path), _) => vec![path.clone()],
        (None, Some(paths)) if !paths.is_empty() => std::env::split_paths(&paths).collect(),
        _ => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    let mut merged: Option<Kubeconfig> = None;
    for path in paths {
        merged = match Kubeconfig::read_from(&path).and_then(|file| merged.clone().unwrap_or_default().merge(file)) {
            Ok(more) => Some(more),
            Err(KubeconfigError::ReadConfig(source, _)) => match (source.kind(), &target.kubeconfig) {
                (ErrorKind::NotFound, None) => continue,
                _ => return Err(Error::Read { path, source }),
            },
            // The parser's message quotes the file, token and all.
            Err(_) => return Err(Error::Kubeconfig(format!("{} is not a valid kubeconfig", path.display()))),
        };
    }
    Ok(merged)
}

async fn in_context(file: Kubeconfig, context: Option<String>) -> Result<Config> {
    let known = crate::output::listed(file.contexts.iter().map(|context| &context.name), ", ");
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..Default::default() }).await;
    config.map_err(|error| {
        Error::Kubeconfig(match error {
            KubeconfigError::LoadContext(name) => format!("the kubeconfig has no context {name:?}; it has [{known}]"),
            KubeconfigError::CurrentContextNotSet => {
                format!("the kubeconfig has no current context; pass --context with one of [{known}]")
            }
            other => format!("the kubeconfig cannot be used: {other}"),
        })
    })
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
