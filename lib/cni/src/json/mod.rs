//! JSON as Go reads it, which real configs and runtimes depend on.
//!
//! Keys match a struct's fields in any letter case, `null` is absent, unknown keys are ignored, the later of two equal
//! keys wins and two objects under one key merge. Nothing is coerced: `"1500"` and `1500.0` are not integers.
//!
//! `#[serde(flatten)]` and `#[serde(untagged)]` hide a struct's fields from the decoder, so do not use them. Decode
//! the same value into several structs instead.

mod decode;
mod parse;

use serde::Serialize;
use serde_json::{Map, Value};

pub use decode::{decode, decode_at, decode_noting};
pub use parse::{MAX_INPUT, count_values, parse, parse_limited};

/// A JSON object.
pub type Object = Map<String, Value>;

/// The member that Go would read for `key`.
pub fn get<'a>(object: &'a Object, key: &str) -> Option<&'a Value> {
    object.iter().rev().find(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_null()).map(|(_, value)| value)
}

/// Removes `key` in every letter case, and returns the value that Go would have read.
pub fn take(object: &mut Object, key: &str) -> Option<Value> {
    let mut taken = Value::Null;
    object.retain(|name, value| {
        let matches = name.eq_ignore_ascii_case(key);
        if matches {
            merge(&mut taken, value.take());
        }
        !matches
    });
    (!taken.is_null()).then_some(taken)
}

/// Sets `key`, so that no other spelling of it can outrank the value.
pub fn set(object: &mut Object, key: &str, value: impl Into<Value>) {
    take(object, key);
    object.insert(key.to_owned(), value.into());
}

/// Indents by four spaces, as Go's plugins do.
pub fn pretty(value: &Value) -> String {
    let mut text = Vec::new();
    let formatter = serde_json::ser::PrettyFormatter::with_indent(b"    ");
    match value.serialize(&mut serde_json::Serializer::with_formatter(&mut text, formatter)) {
        Ok(()) => String::from_utf8_lossy(&text).into_owned(),
        Err(_) => value.to_string(),
    }
}

/// Lays a later occurrence of a key over an earlier one.
fn merge(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (_, Value::Null) => {}
        (Value::Object(earlier), Value::Object(later)) => {
            for (key, value) in later {
                insert_last(earlier, key, value);
            }
        }
        (earlier, later) => *earlier = later,
    }
}

/// A repeated key moves to the end, where it also outranks its spellings in other letter cases.
fn insert_last(object: &mut Object, key: String, value: Value) {
    // Shifting costs as much as the object is long, so only an object of a config's size keeps its exact order.
    let earlier = if object.len() <= 256 { object.shift_remove(&key) } else { object.swap_remove(&key) };
    let mut merged = earlier.unwrap_or(Value::Null);
    merge(&mut merged, value);
    object.insert(key, merged);
}
