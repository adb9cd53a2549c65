//! Hardware addresses.

use std::fmt;
use std::str::FromStr;

/// A hardware address: six bytes on Ethernet, twenty on InfiniBand, none on a layer 3 device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mac(pub(crate) Vec<u8>);

#[derive(Debug, thiserror::Error)]
#[error("not a MAC address such as 02:00:00:00:00:01")]
pub struct InvalidMac;

impl Mac {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl FromStr for Mac {
    type Err = InvalidMac;

    /// Accepts what Go's `net.ParseMAC` does: 6, 8 or 20 bytes, as `02:00:…`, `02-00-…` or `0200.…`.
    fn from_str(text: &str) -> Result<Self, InvalidMac> {
        let separator = text.chars().find(|c| matches!(c, ':' | '-' | '.')).ok_or(InvalidMac)?;
        let width = if separator == '.' { 4 } else { 2 };
        let mut bytes = Vec::new();
        for group in text.split(separator) {
            if group.len() != width || !group.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                return Err(InvalidMac);
            }
            let value = u16::from_str_radix(group, 16).map_err(|_| InvalidMac)?;
            bytes.extend_from_slice(&value.to_be_bytes()[2 - width / 2..]);
        }
        if matches!(bytes.len(), 6 | 8 | 20) { Ok(Self(bytes)) } else { Err(InvalidMac) }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups: Vec<_> = self.0.iter().map(|byte| format!("{byte:02x}")).collect();
        f.write_str(&groups.join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colon_hyphen_and_dotted_forms_name_the_same_address() {
        for text in ["02:AB:00:00:5e:01", "02-ab-00-00-5E-01", "02ab.0000.5e01"] {
            assert_eq!(text.parse::<Mac>().unwrap().to_string(), "02:ab:00:00:5e:01");
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in ["", "02:ab:00:00:5e", "02:ab-00:00:5e:01", "2:ab:00:00:5e:01", "+2:ab:00:00:5e:01", "é:é:é:é:é:é"]
        {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }
}
