//! Raw netlink attributes, for the few messages that have no typed form in netlink-packet-route.

use netlink_packet_core::{DefaultNla, Emitable, NlaBuffer, NlasIterator};

pub(crate) fn encode(kind: u16, value: &[u8]) -> Vec<u8> {
    emit(&DefaultNla::new(kind, value.to_vec()))
}

pub(crate) fn emit(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

pub(crate) fn all(bytes: &[u8]) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(bytes).map_while(Result::ok)
}

/// The value at the end of a path of nested attribute types.
pub(crate) fn find<'a>(bytes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(bytes, |bytes, kind| {
        let found = all(bytes).find(|attribute| attribute.kind() == *kind)?;
        let length = usize::from(found.length());
        found.into_inner().get(4..length)
    })
}

pub(crate) fn array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..offset + N)?.try_into().ok()
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}
