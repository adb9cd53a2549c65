//! `subnet.env`, in which flanneld tells the plugin about the node's share of the network.

use braid_cni::{Code, Error, Result, ip, quote};
use ipnet::IpNet;

const NETWORK_KEYS: [&str; 2] = ["FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK"];
const SUBNET_KEYS: [&str; 2] = ["FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"];
const MTU_KEY: &str = "FLANNEL_MTU";
const MASQUERADE_KEY: &str = "FLANNEL_IPMASQ";

/// The file's values. Lists have IPv4 first, and no host bits.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SubnetEnv {
    /// Where all nodes' pods are.
    pub(super) networks: Vec<IpNet>,
    /// Where this node's pods are.
    pub(super) subnets: Vec<IpNet>,
    pub(super) mtu: u32,
    /// Whether flanneld masquerades, so that the delegate need not.
    pub(super) masquerades: bool,
}

impl SubnetEnv {
    /// Reads what flanneld writes, and what a person or a template writes for a shell to source.
    pub fn parse(content: &[u8]) -> Result<Self> {
        let (text, ..) = encoding_rs::UTF_8.decode(content);
        let value =
            |key: &str| text.lines().rev().filter_map(assignment).find(|(name, _)| *name == key).map(|(_, v)| v);
        let filled = |key: &str| value(key).filter(|value| !value.is_empty());
        let lacks = |what: &str| {
            let message =
                format!("the subnet file is incomplete: it lacks {what}; see the log of flanneld on this node");
            Error::new(Code::TRY_AGAIN, message)
        };

        // Before the values, so that a file which is cut short is called that, wherever the cut falls.
        for keys in [NETWORK_KEYS, SUBNET_KEYS] {
            keys.into_iter().find_map(filled).ok_or_else(|| lacks(&keys.join(" or ")))?;
        }
        let mtu = filled(MTU_KEY).ok_or_else(|| lacks(MTU_KEY))?;
        // Any word but "true" means false, as upstream, so only the missing line end gives a cut one away.
        let is_cut = |word: &str| {
            text.ends_with(&format!("{MASQUERADE_KEY}={word}"))
                && ["true", "false"].iter().any(|whole| whole.starts_with(word) && *whole != word)
        };
        let masquerades = value(MASQUERADE_KEY).filter(|word| !is_cut(word)).ok_or_else(|| lacks(MASQUERADE_KEY))?;

        let mut env = Self { masquerades: masquerades == "true", ..Self::default() };
        env.mtu =
            mtu.parse().map_err(|_| Error::config(format!("{MTU_KEY} {} is not a number of bytes", quote(mtu))))?;
        let cidr = |key: &str, text: &str| {
            ip::parse_cidr(text.trim()).map(|net| net.trunc()).map_err(|error| Error::config(format!("{key} {error}")))
        };
        for key in NETWORK_KEYS {
            for listed in filled(key).into_iter().flat_map(|list| list.split(',')) {
                let network = cidr(key, listed)?;
                if !env.networks.contains(&network) {
                    env.networks.push(network);
                }
            }
        }
        for key in SUBNET_KEYS {
            env.subnets.extend(filled(key).map(|subnet| cidr(key, subnet)).transpose()?);
        }
        Ok(env)
    }
}

/// A line's name and value, without `export`, a comment, white space or quotes.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.split('#').next()?.trim_start();
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let value = value.trim();
    let unquoted = ['"', '\''].into_iter().find_map(|mark| value.strip_prefix(mark)?.strip_suffix(mark));
    Some((name.trim(), unquoted.unwrap_or(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUAL_STACK: &str = "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.7.1/24\nFLANNEL_IPV6_NETWORK=fd42::/56\n\
                              FLANNEL_IPV6_SUBNET=fd42:0:0:7::1/64\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";

    fn parse(text: &str) -> Result<SubnetEnv> {
        SubnetEnv::parse(text.as_bytes())
    }

    #[test]
    fn every_way_of_writing_the_file_gives_the_same_values() {
        let nets = |texts: [&str; 2]| texts.map(|text| text.parse().unwrap()).to_vec();
        let expected = SubnetEnv {
            networks: nets(["10.42.0.0/16", "fd42::/56"]),
            subnets: nets(["10.42.7.0/24", "fd42:0:0:7::/64"]),
            mtu: 1450,
            masquerades: true,
        };
        for text in [
            DUAL_STACK.to_owned(),
            DUAL_STACK.trim_end().to_owned(),
            format!("\u{feff}{}", DUAL_STACK.replace('\n', "\r\n")),
            DUAL_STACK.replace("FLANNEL", "export FLANNEL").replace('=', "=\"").replace('\n', "\" # a=b\n"),
            DUAL_STACK.replace("FLANNEL", "\n  FLANNEL").replace('=', " = "),
            DUAL_STACK.lines().rev().collect::<Vec<_>>().join("\n"),
            DUAL_STACK.replace("/16", "/16, 10.42.0.1/16"),
            format!("FLANNEL_MTU=9000\nFLANNEL_SUBNET\nOTHER=1\n{DUAL_STACK}#FLANNEL_MTU=1\n"),
        ] {
            assert_eq!(parse(&text).as_ref(), Ok(&expected), "{text:?}");
        }
        let utf16: Vec<_> = format!("\u{feff}{DUAL_STACK}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(SubnetEnv::parse(&utf16), Ok(expected));
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_to_be_tried_again() {
        for whole in [DUAL_STACK.to_owned(), DUAL_STACK.replace("true", "false")] {
            for length in 0..whole.trim_end().len() {
                assert_eq!(parse(&whole[..length]).unwrap_err().code, Code::TRY_AGAIN, "{:?}", &whole[..length]);
            }
        }
    }

    #[test]
    fn a_wrong_value_is_named_with_its_key() {
        for (good, bad, expected) in [
            ("/16", "/33", "FLANNEL_NETWORK \"10.42.0.0/33\" is not a CIDR"),
            ("::1/64", "::1", "FLANNEL_IPV6_SUBNET \"fd42:0:0:7::1\" is not a CIDR"),
            ("1450", "-1", "FLANNEL_MTU \"-1\" is not a number"),
        ] {
            let error = parse(&DUAL_STACK.replace(good, bad)).unwrap_err();
            assert!(error.code == Code::INVALID_CONFIG && error.msg.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_damaged_file_is_refused_in_one_short_line_or_has_a_subnet_and_a_network() {
        braid_fuzz::check(braid_fuzz::text(&[DUAL_STACK]), |text| match parse(&text) {
            Ok(env) => {
                assert!(!env.subnets.is_empty() && !env.networks.is_empty());
                true
            }
            Err(error) => {
                assert!(error.msg.chars().count() < 300 && !error.msg.contains('\n'), "{error}");
                false
            }
        });
    }
}
