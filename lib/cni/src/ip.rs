//! Addresses as Go reads them: no leading zeros, and an empty string for "none".

use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::{Error, Result, quote};

/// Parses an address. An IPv4-mapped one counts as IPv4.
pub fn parse_addr(text: &str) -> Result<IpAddr> {
    let parsed = text.parse::<IpAddr>().map_err(|_| Error::config(format!("{} is not an IP address", quote(text))));
    parsed.map(|address| address.to_canonical())
}

/// Parses `address/length`, keeping the host bits.
pub fn parse_cidr(text: &str) -> Result<IpNet> {
    text.split_once('/')
        .filter(|(_, length)| length.bytes().all(|byte| byte.is_ascii_digit()))
        .and_then(|(address, length)| IpNet::new(address.parse().ok()?, length.parse().ok()?).ok())
        .ok_or_else(|| Error::config(format!("{} is not a CIDR such as 192.0.2.0/24", quote(text))))
}

/// For `#[serde(deserialize_with)]` on an `IpNet`.
pub fn cidr<'de, D: Deserializer<'de>>(deserializer: D) -> Result<IpNet, D::Error> {
    parse_cidr(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// For `#[serde(default, deserialize_with)]` on an `Option<IpNet>`.
pub fn optional_cidr<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<IpNet>, D::Error> {
    unless_empty(deserializer, parse_cidr)
}

/// For `#[serde(default, deserialize_with)]` on an `Option<IpAddr>`.
pub fn optional_addr<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<IpAddr>, D::Error> {
    unless_empty(deserializer, parse_addr)
}

pub(crate) fn unless_empty<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: fn(&str) -> Result<T>,
) -> Result<Option<T>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?.filter(|text| !text.is_empty());
    text.map(|text| parse(&text).map_err(D::Error::custom)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cidr_keeps_its_host_bits_and_must_be_exact() {
        assert_eq!(parse_cidr("10.1.2.3/24").unwrap().to_string(), "10.1.2.3/24");
        assert_eq!(parse_cidr("fd00::1/64").unwrap().to_string(), "fd00::1/64");
        for text in ["10.1.2.3", "10.1.2.3/33", "010.1.2.3/24", "10.1.2.3/+8", "10.1.2.3/", " 10.1.2.3/8"] {
            assert!(parse_cidr(text).is_err(), "{text}");
        }
    }
}
