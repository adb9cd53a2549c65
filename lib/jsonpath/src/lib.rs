//! Paths of member names, such as `$.credential.access_token`, in place of the crate `jsonpath-rust`.
//!
//! kube always links that crate, and uses it only for the `token-key` and `expiry-key` of a kubeconfig's `gcp` auth
//! provider. It brings a regular expression engine, whose Unicode tables every start of `braid` would have to relocate.

use serde_json::Value;

/// A path with an index, a wildcard or a filter.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("only member names with dots between them are supported, as in {{.credential.access_token}}")]
pub struct UnsupportedPath;

/// The method that kube calls.
pub trait JsonPath {
    /// The value at `path`, or nothing if there is none.
    fn query(&self, path: &str) -> Result<Vec<&Self>, UnsupportedPath>;
}

impl JsonPath for Value {
    fn query(&self, path: &str) -> Result<Vec<&Self>, UnsupportedPath> {
        let mut names = path.strip_prefix("$.").ok_or(UnsupportedPath)?.split('.');
        let is_name = |name: &str| !name.is_empty() && !name.contains(['[', '*']);
        if !names.clone().all(is_name) {
            return Err(UnsupportedPath);
        }
        Ok(names.try_fold(self, |value, name| value.get(name)).into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn member_names_are_followed_and_other_paths_are_refused() {
        let output = json!({"credential": {"access_token": "secret"}, "list": ["first"]});
        assert_eq!(output.query("$.credential.access_token"), Ok(vec![&json!("secret")]));
        for absent in ["$.token", "$.credential.access_token.more", "$.list.0"] {
            assert_eq!(output.query(absent), Ok(vec![]), "{absent}");
        }
        for path in ["$.list[0]", "$..access_token", "$.credential.*", "$['list']", "$.", "credential"] {
            assert_eq!(output.query(path), Err(UnsupportedPath), "{path}");
        }
    }
}
