//! Reading nftables rules, following `linux/netfilter/nf_tables.h`.
//!
//! Asking the kernel takes microseconds, needs no `nft` program, and tells an absent table from a failure.

use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;

use crate::Result;
use crate::attribute::{all, array, encode, find, text};
use crate::socket::Socket;

const NFT_MSG_GETCHAIN: u16 = 0xa04;
const NFT_MSG_GETRULE: u16 = 0xa07;
/// The table of a chain and of a rule alike.
const NFTA_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_DATA_VALUE: u16 = 1;
const UDATA_COMMENT: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NftFamily {
    Inet = 1,
    Ip = 2,
    Bridge = 7,
    Ip6 = 10,
}

#[derive(Clone, Debug, Default)]
pub struct NftTable {
    pub chains: Vec<String>,
    pub rules: Vec<NftRule>,
}

#[derive(Clone, Debug, Default)]
pub struct NftRule {
    pub chain: String,
    pub handle: u64,
    pub comment: String,
    /// The constants that the rule compares with or rewrites to: addresses, ports, link names.
    pub constants: Vec<Vec<u8>>,
}

impl NftTable {
    /// Reads a table in the calling thread's namespace. One that is absent, as all are on a kernel without
    /// nftables, is empty.
    pub fn read(family: NftFamily, name: &str) -> Result<Self> {
        let unsupported = [Errno::ENOENT, Errno::EINVAL, Errno::EOPNOTSUPP, Errno::EPROTONOSUPPORT];
        match Self::dump(family, name) {
            Err(error) if error.errno().is_some_and(|errno| unsupported.contains(&errno)) => Ok(Self::default()),
            other => other,
        }
    }

    fn dump(family: NftFamily, name: &str) -> Result<Self> {
        let operation = format!("reading nftables table {name:?}");
        let socket = Socket::open(NETLINK_NETFILTER)?;
        let wire_name = format!("{name}\0").into_bytes();
        let request = [vec![family as u8, 0, 0, 0], encode(NFTA_TABLE, &wire_name)].concat();
        let list = |kind| -> Result<Vec<Vec<u8>>> {
            let objects = socket.dump(&operation, kind, &request)?.into_iter();
            let attributes = objects.filter_map(|object| object.get(4..).map(<[u8]>::to_vec));
            Ok(attributes.filter(|object| find(object, &[NFTA_TABLE]) == Some(&wire_name)).collect())
        };
        Ok(Self {
            chains: list(NFT_MSG_GETCHAIN)?.iter().filter_map(|c| find(c, &[NFTA_CHAIN_NAME]).map(text)).collect(),
            rules: list(NFT_MSG_GETRULE)?.iter().filter_map(|rule| NftRule::parse(rule)).collect(),
        })
    }
}

impl NftRule {
    fn parse(attributes: &[u8]) -> Option<Self> {
        let expressions = all(find(attributes, &[NFTA_RULE_EXPRESSIONS]).unwrap_or_default());
        let constants = expressions.filter_map(|expression| {
            let field = match find(expression.value(), &[NFTA_EXPR_NAME])? {
                b"cmp\0" => NFTA_CMP_DATA,
                b"immediate\0" => NFTA_IMMEDIATE_DATA,
                _ => return None,
            };
            find(expression.value(), &[NFTA_EXPR_DATA, field, NFTA_DATA_VALUE]).map(<[u8]>::to_vec)
        });
        Some(Self {
            chain: text(find(attributes, &[NFTA_RULE_CHAIN])?),
            handle: u64::from_be_bytes(array(find(attributes, &[NFTA_RULE_HANDLE])?, 0)?),
            comment: find(attributes, &[NFTA_RULE_USERDATA]).and_then(comment).unwrap_or_default(),
            constants: constants.collect(),
        })
    }
}

/// A rule's user data is a list of one-byte types and lengths, each followed by its value.
fn comment(mut data: &[u8]) -> Option<String> {
    while let [kind, length, rest @ ..] = data {
        let (value, rest) = rest.split_at_checked(usize::from(*length))?;
        if *kind == UDATA_COMMENT {
            return Some(text(value));
        }
        data = rest;
    }
    None
}
