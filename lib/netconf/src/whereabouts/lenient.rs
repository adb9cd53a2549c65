//! Addresses with leading zeros, which upstream reads as decimal in most keys.

use std::net::IpAddr;

use braid_cni::{Result, ip};
use ipnet::IpNet;

pub(super) fn addr(text: &str) -> Result<IpAddr> {
    ip::parse_addr(&without_zeros(text)).or_else(|_| ip::parse_addr(text))
}

pub(super) fn cidr(text: &str) -> Result<IpNet> {
    ip::parse_cidr(&without_zeros(text)).or_else(|_| ip::parse_cidr(text))
}

fn without_zeros(text: &str) -> String {
    let mut plain = String::new();
    for piece in text.split_inclusive(['.', ':', '/']) {
        let rest = piece.trim_start_matches('0');
        if rest.len() < piece.len() && !rest.starts_with(|c: char| c.is_ascii_hexdigit()) {
            plain.push('0');
        }
        plain.push_str(rest);
    }
    plain
}
