//! `CNI_ARGS`: `KEY=VALUE` pairs joined by `;`.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::{Code, Error, Result, quote};

/// The pairs in order. A key may repeat, and then the last one counts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Args(Vec<(String, String)>);

impl Args {
    /// Splits each pair at its first `=`. A piece without one is an error.
    pub fn parse(text: &str) -> Result<Self> {
        match text.split(';').find(|piece| !piece.is_empty() && !piece.contains('=')) {
            Some(piece) => Err(invalid(format!("CNI_ARGS item {} is not KEY=VALUE", quote(piece)))),
            None => Ok(Self::parse_lenient(text)),
        }
    }

    /// Like [`Args::parse`], but drops what is not a pair.
    pub fn parse_lenient(text: &str) -> Self {
        let pairs = text.split(';').filter_map(|piece| piece.split_once('='));
        Self(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    /// The value of `key`, unless it is absent or empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }

    /// Sets `key`. Text that would read as a further pair is refused, since the format has no escapes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        if key.is_empty() || key.contains([';', '=', '\0']) || value.contains([';', '\0']) {
            return Err(invalid(format!("{} cannot be passed as {} in CNI_ARGS", quote(value), quote(key))));
        }
        self.0.retain(|(name, _)| name != key);
        self.0.push((key.to_owned(), value.to_owned()));
        Ok(())
    }

    /// The pairs in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Refuses keys outside `known`, unless `IgnoreUnknown` is set.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        if self.get("IgnoreUnknown").is_some_and(is_true) {
            return Ok(());
        }
        match self.iter().find(|(key, _)| *key != "IgnoreUnknown" && !known.contains(key)) {
            Some((key, _)) => Err(invalid(format!("CNI_ARGS key {} is unknown; add IgnoreUnknown=1", quote(key)))),
            None => Ok(()),
        }
    }
}

impl Display for Args {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (key, value)) in self.iter().enumerate() {
            write!(f, "{}{key}={value}", if index == 0 { "" } else { ";" })?;
        }
        Ok(())
    }
}

pub(crate) fn is_true(text: &str) -> bool {
    text == "1" || text.eq_ignore_ascii_case("true")
}

fn invalid(message: String) -> Error {
    Error::new(Code::INVALID_ENVIRONMENT, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_last_of_a_key_counts_and_values_may_hold_equals_signs() {
        let args = Args::parse("A=1;B=x=y;A=2;C=;").unwrap();
        assert_eq!([args.get("A"), args.get("B"), args.get("C"), args.get("a")], [Some("2"), Some("x=y"), None, None]);
        assert_eq!(Args::parse("A=1;B").unwrap_err().code, Code::INVALID_ENVIRONMENT);
    }

    #[test]
    fn unknown_keys_need_permission() {
        assert!(Args::parse("MAC=a;X=1").unwrap().allow_only(&["MAC"]).is_err());
        assert!(Args::parse("MAC=a;X=1;IgnoreUnknown=True").unwrap().allow_only(&["MAC"]).is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_value_can_add_a_key(value in "[a=; ,]{0,8}") {
            let mut args = Args::default();
            if args.set("IP", &value).is_ok() {
                prop_assert_eq!(Args::parse(&args.to_string()).unwrap(), args);
            } else {
                prop_assert!(value.contains(';'));
            }
        }
    }
}
