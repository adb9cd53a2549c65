//! The `master` key, which names a parent link.

use braid_cni::{Error, Result, ip, quote};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

/// Candidates, of which the first that this node has is used. With none, it is the default route's link.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Master(Vec<Candidate>);

#[derive(Clone, Debug)]
pub enum Candidate {
    Name(String),
    /// The link that has an address in this subnet. No link's name can hold a slash.
    Subnet(IpNet),
}

impl TryFrom<Value> for Master {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let candidate = |value: &Value| match value.as_str() {
            Some(text) if text.contains('/') => ip::parse_cidr(text).map(|net| Candidate::Subnet(net.trunc())),
            Some(name) if !name.is_empty() => Ok(Candidate::Name(name.to_owned())),
            _ => Err(Error::config("expected a link's name, a subnet, or a list of those")),
        };
        match &value {
            Value::String(text) if text.is_empty() => Ok(Self::default()),
            Value::Array(items) if !items.is_empty() => items.iter().map(candidate).collect::<Result<_>>().map(Self),
            other => Ok(Self(vec![candidate(other)?])),
        }
    }
}

impl Master {
    pub fn named(name: &str) -> Self {
        Self(vec![Candidate::Name(name.to_owned())])
    }

    pub fn is_unset(&self) -> bool {
        self.0.is_empty()
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.0
    }
}

impl Candidate {
    pub fn describe(&self) -> String {
        match self {
            Self::Name(name) => quote(name),
            Self::Subnet(subnet) => subnet.to_string(),
        }
    }
}
