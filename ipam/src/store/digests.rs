//! A set of texts in about five bytes each, for an annotation.

use std::hash::Hasher;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

/// A 32-bit digest of each member, sorted. It is stored, as base64 of the big-endian digests.
///
/// In a set of 10,000, one text in 400,000 that is not a member passes for one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct DigestSet(Vec<u32>);

impl DigestSet {
    pub fn contains(&self, text: &str) -> bool {
        self.0.binary_search(&digest(text)).is_ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: AsRef<str>> FromIterator<T> for DigestSet {
    fn from_iter<I: IntoIterator<Item = T>>(texts: I) -> Self {
        let mut digests: Vec<_> = texts.into_iter().map(|text| digest(text.as_ref())).collect();
        digests.sort_unstable();
        Self(digests)
    }
}

impl From<String> for DigestSet {
    fn from(text: String) -> Self {
        Self(BASE64.decode(text).unwrap_or_default().as_chunks().0.iter().copied().map(u32::from_be_bytes).collect())
    }
}

impl From<DigestSet> for String {
    fn from(set: DigestSet) -> Self {
        BASE64.encode(set.0.into_iter().flat_map(u32::to_be_bytes).collect::<Vec<_>>())
    }
}

/// FNV-1a of 64 bits, with its halves folded together.
fn digest(text: &str) -> u32 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(text.as_bytes());
    let whole = hasher.finish();
    (whole ^ (whole >> 32)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_that_of_the_published_fnv_test_vectors() {
        // FNV-1a gives af63dc4c8601ec8c for "a", and 85944171f73967e8 for "foobar".
        let stored = BASE64.encode([0x29, 0x62, 0x30, 0xc0, 0x72, 0xad, 0x26, 0x99]);
        assert_eq!(String::from(DigestSet::from_iter(["foobar", "a"])), stored);
        assert_eq!(
            ["a", "foobar", "b"].map(|text| DigestSet::from(stored.clone()).contains(text)),
            [true, true, false]
        );
    }
}
