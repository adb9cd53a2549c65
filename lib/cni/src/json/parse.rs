//! From bytes to a value, within the limits on input.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::{Object, insert_last};
use crate::{Code, Error, Result};

/// The most input that any part of Braid reads at once, in bytes.
pub const MAX_INPUT: usize = 4 << 20;
const MAX_DEPTH: usize = 64;

/// Parses JSON text, unless it is too long or too deep. `what` names it in the error, which gives the line and column.
pub fn parse(text: &[u8], what: &str) -> Result<Value> {
    parse_limited(text, what, usize::MAX)
}

/// Like [`parse`], but also refuses text that holds more than `max_values` [values](count_values).
pub fn parse_limited(text: &[u8], what: &str, max_values: usize) -> Result<Value> {
    if text.len() > MAX_INPUT {
        return Err(Error::new(Code::DECODING, format!("{what} is larger than the limit of 4 MiB")));
    }
    let size = measure(text);
    if size.depth > MAX_DEPTH {
        return Err(Error::new(Code::DECODING, format!("{what} has more than {MAX_DEPTH} levels of nesting")));
    }
    if size.values > max_values {
        return Err(Error::new(Code::DECODING, format!("{what} has more than the limit of {max_values} JSON values")));
    }
    // Go replaces invalid UTF-8. It refuses a byte-order mark, but nothing is gained by doing the same.
    let text = String::from_utf8_lossy(text);
    let mut reader = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    Builder
        .deserialize(&mut reader)
        .and_then(|value| reader.end().map(|()| value))
        .map_err(|error| Error::new(Code::DECODING, format!("invalid JSON in {what}: {error}")))
}

/// How many values the text holds, lists and objects included. Each takes up to a few hundred bytes once it is parsed.
pub fn count_values(text: &[u8]) -> usize {
    measure(text).values
}

struct Size {
    depth: usize,
    values: usize,
}

/// Looks before anything is built, since a value can take a hundred times the room of its text.
fn measure(text: &[u8]) -> Size {
    let (mut bytes, mut depth, mut in_string) = (text.iter(), 0_usize, false);
    let (mut size, mut previous) = (Size { depth: 0, values: 1 }, b' ');
    while let Some(&byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b',', false) => size.values += 1,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ if byte.is_ascii_whitespace() => continue,
            _ => {}
        }
        // Every member but the first follows a comma.
        size.values += usize::from(matches!(previous, b'[' | b'{') && !matches!(byte, b']' | b'}'));
        size.depth = size.depth.max(depth);
        previous = if in_string { b'"' } else { byte };
    }
    size
}

/// Builds a value, merging repeated keys.
#[derive(Clone, Copy)]
struct Builder;

impl<'de> DeserializeSeed<'de> for Builder {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($kind:ty)),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(self)? {
            list.push(item);
        }
        // A list of one would otherwise have room for four.
        list.shrink_to_fit();
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut object = Object::new();
        while let Some(key) = members.next_key()? {
            insert_last(&mut object, key, members.next_value_seed(self)?);
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn broken_text_is_located() {
        let error = parse(b"{\n \"a\": 1,\n}", "the config").unwrap_err();
        assert_eq!(error, Error::new(Code::DECODING, "invalid JSON in the config: trailing comma at line 3 column 1"));
    }

    #[test]
    fn repeated_keys_follow_go() {
        let text = br#"{"a": 1, "o": {"x": 1}, "a": 2, "o": {"y": 2}, "a": null}"#;
        assert_eq!(parse(text, "it").unwrap(), json!({"a": 2, "o": {"x": 1, "y": 2}}));
    }

    #[test]
    fn input_is_refused_just_past_each_limit() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse(nested(64).as_bytes(), "it").is_ok());
        assert!(parse(nested(65).as_bytes(), "it").unwrap_err().msg.contains("64 levels"));
        assert!(parse(format!(r#"["\"{0}", "\\", "{0}"]"#, "[".repeat(65)).as_bytes(), "it").is_ok());
        assert!(parse(&vec![b' '; MAX_INPUT + 1], "it").unwrap_err().msg.contains("4 MiB"));
        assert!(parse_limited(b"[1, 2]", "it", 3).is_ok());
        assert!(parse_limited(b"[1, 2]", "it", 2).unwrap_err().msg.contains("2 JSON values"));
    }

    #[test]
    fn values_are_counted_without_being_built() {
        for (text, count) in [("1", 1), ("[ ]", 1), (r#"["[a,\"{"]"#, 2), (r#"{"a": [1, [2], {}], "b": null}"#, 7)] {
            assert_eq!(count_values(text.as_bytes()), count, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn it_accepts_exactly_what_is_json(text in r#"([\[\]{},: ]|"a"|1|-2\.5|null|true){0,7}"#) {
            prop_assert_eq!(parse(text.as_bytes(), "it").is_ok(), serde_json::from_str::<Value>(&text).is_ok());
        }
    }
}
