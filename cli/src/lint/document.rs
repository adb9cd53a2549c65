//! YAML and JSON as people save them, read into a tree that remembers its lines.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

/// A value, and the line on which it starts.
#[derive(Debug, PartialEq)]
pub(super) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
}

#[derive(Debug, PartialEq)]
pub(super) enum Value {
    Null,
    Flag(bool),
    Number(f64),
    Text(String),
    List(Vec<Node>),
    Map(BTreeMap<String, Node>),
}

/// Text that is neither YAML nor JSON.
#[derive(Debug, PartialEq)]
pub(super) struct Syntax {
    pub(super) line: usize,
    pub(super) column: usize,
    pub(super) message: String,
}

impl Node {
    /// The value at a path of keys, unless it is null.
    pub(super) fn at(&self, path: &[&str]) -> Option<&Self> {
        let found = path.iter().try_fold(self, |node, key| node.members()?.get(*key));
        found.filter(|node| node.value != Value::Null)
    }

    pub(super) fn text_at(&self, path: &[&str]) -> Option<&str> {
        if let Value::Text(text) = &self.at(path)?.value { Some(text) } else { None }
    }

    pub(super) fn items_at(&self, path: &[&str]) -> &[Self] {
        if let Some(Self { value: Value::List(items), .. }) = self.at(path) { items } else { &[] }
    }

    pub(super) fn members(&self) -> Option<&BTreeMap<String, Self>> {
        if let Value::Map(members) = &self.value { Some(members) } else { None }
    }
}

/// Decodes UTF-8, or the UTF-16 that PowerShell's `>` writes, and drops the byte-order mark.
pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Files that were joined with cat have a mark at the start of each.
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n")
}

/// Every document of the text: YAML's, or JSON values one after another.
pub(super) fn parse(text: &str) -> Result<Vec<Node>, Syntax> {
    if text.trim_start().starts_with(['{', '[']) {
        // YAML's flow style starts in the same way.
        return json(text).or_else(|error| yaml(text).map_err(|_| error));
    }
    yaml(text)
}

fn json(text: &str) -> Result<Vec<Node>, Syntax> {
    let read = || {
        // Raw values have no limit on their depth, and whole ones do.
        let stream = || serde_json::Deserializer::from_str(text);
        stream().into_iter::<serde_json::Value>().try_for_each(|value| value.map(drop))?;
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| text[at..].as_ptr()).collect();
        stream().into_iter().map(|raw| json_node(raw?, &line_ends)).collect::<serde_json::Result<_>>()
    };
    read().map_err(|error| Syntax {
        line: error.line(),
        column: error.column(),
        message: format!("invalid JSON: {error}"),
    })
}

/// A raw value borrows from the file's text, so its address gives its line.
fn json_node(raw: &RawValue, line_ends: &[*const u8]) -> serde_json::Result<Node> {
    let text = raw.get();
    let value = match text.bytes().next() {
        Some(b'{') => {
            let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)?.into_iter();
            let members = members.map(|(key, raw)| Ok((key, json_node(raw, line_ends)?)));
            Value::Map(members.collect::<serde_json::Result<_>>()?)
        }
        Some(b'[') => {
            let items = serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter();
            Value::List(items.map(|raw| json_node(raw, line_ends)).collect::<Result<_, _>>()?)
        }
        Some(b'"') => Value::Text(serde_json::from_str(text)?),
        Some(b'n') => Value::Null,
        Some(letter @ (b't' | b'f')) => Value::Flag(letter == b't'),
        _ => Value::Number(text.parse().unwrap_or_default()),
    };
    Ok(Node { line: line_ends.partition_point(|end| *end < text.as_ptr()) + 1, value })
}

/// As lenient as kubectl, and with room for the dump of a large cluster. The limits on aliases and depth stay.
fn yaml(text: &str) -> Result<Vec<Node>, Syntax> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        strict_indentation: false,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: 1 << 30,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let (line, column) = error.location().map_or((1, 1), |at| (at.line() as usize, at.column() as usize));
        Syntax {
            line,
            column,
            message: format!("invalid YAML: {}", error.render_with_formatter(&UserMessageFormatter)),
        }
    })
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Spanned::deserialize(deserializer).map(|found| Self { line: found.defined.line() as usize, value: found.value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("YAML")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Number(number))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Flag(flag))
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| members.next_entry().transpose()).collect::<Result<_, _>>().map(Value::Map)
    }
}
