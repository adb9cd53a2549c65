//! Hardware addresses.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserializer, Serialize, Serializer};

use crate::{Error, Result, quote};

/// A hardware address. It prints in lower case with colons.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Mac(Vec<u8>);

impl Mac {
    /// The address's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// For `#[serde(default, deserialize_with)]` on an `Option<Mac>`: an empty string is none.
    pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Self>, D::Error> {
        crate::ip::unless_empty(deserializer, str::parse)
    }
}

impl From<Vec<u8>> for Mac {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl FromStr for Mac {
    type Err = Error;

    /// Reads 6, 8 or 20 bytes as `02:00:…`, `02-00-…` or `0200.0000.…`.
    fn from_str(text: &str) -> Result<Self> {
        [(':', 2), ('-', 2), ('.', 4)]
            .into_iter()
            .find(|&(separator, width)| {
                text.split(separator).all(|group| group.len() == width && group.bytes().all(|b| b.is_ascii_hexdigit()))
            })
            .map(|(separator, _)| text.replace(separator, ""))
            .filter(|digits| matches!(digits.len(), 12 | 16 | 40))
            .and_then(|digits| {
                (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).ok()).collect()
            })
            .map(Self)
            .ok_or_else(|| Error::config(format!("{} is not a MAC address such as 02:00:5e:00:53:01", quote(text))))
    }
}

impl Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, byte) in self.0.iter().enumerate() {
            write!(f, "{}{byte:02x}", if index == 0 { "" } else { ":" })?;
        }
        Ok(())
    }
}

impl Serialize for Mac {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_three_spellings_give_one_address() {
        for text in ["02:AB:00:00:00:01", "02-ab-00-00-00-01", "02ab.0000.0001"] {
            assert_eq!(text.parse::<Mac>().unwrap().to_string(), "02:ab:00:00:00:01");
        }
        for text in ["", "02:ab:00:00:00", "02:ab-00:00:00:01", "+2:ab:00:00:00:01", "02:ab:00:00:00:01;IP=x"] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }
}
