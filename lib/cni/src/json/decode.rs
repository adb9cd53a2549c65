//! From a value to a type, by Go's rules, with the path in every error.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::{self, Display};

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Unexpected, Visitor};
use serde_json::Value;

use super::{Object, merge};
use crate::{Code, Error, Finding, Result, closest, quote};

/// Keys that any config may have, whichever struct is reading it. They are never misspellings.
const STANDARD_KEYS: [&str; 12] = [
    "args",
    "capabilities",
    "cniVersion",
    "cniVersions",
    "deviceID",
    "dns",
    "ipam",
    "name",
    "pciBusID",
    "prevResult",
    "runtimeConfig",
    "type",
];

/// Decodes a value.
pub fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    decode_at(value, "")
}

/// Decodes a value that stands at `path` in a larger one, which errors then mention.
pub fn decode_at<T: DeserializeOwned>(value: &Value, path: &str) -> Result<T> {
    T::deserialize(Node { value, path: &Path::Root(path), findings: None }).map_err(|error| error.at_root(path))
}

/// Like [`decode_at`], and adds a warning for each ignored key that looks like a misspelling of a field.
pub fn decode_noting<T: DeserializeOwned>(value: &Value, path: &str, findings: &mut Vec<Finding>) -> Result<T> {
    let noted = RefCell::default();
    let decoded = T::deserialize(Node { value, path: &Path::Root(path), findings: Some(&noted) });
    findings.append(&mut noted.into_inner());
    decoded.map_err(|error| error.at_root(path))
}

enum Path<'a> {
    Root(&'a str),
    Key(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root(key) | Self::Key(Self::Root(""), key) => f.write_str(key),
            Self::Key(parent, key) => write!(f, "{parent}.{key}"),
            Self::Index(parent, index) => write!(f, "{parent}[{index}]"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct DecodeError {
    code: Code,
    cause: String,
    /// The innermost path that the error passed through.
    path: Option<String>,
}

impl DecodeError {
    /// `root` is the path of the whole value, which is at fault if no part of it is.
    fn at_root(self, root: &str) -> Error {
        match self.path.as_deref().or(Some(root).filter(|root| !root.is_empty())) {
            Some(path) => Error::new(self.code, format!("{} (in {})", self.cause, quote(path))),
            None => Error::new(self.code, self.cause),
        }
    }

    fn mismatch(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        let found = match found {
            Unexpected::Str(text) => format!("the string {}", quote(text)),
            // In full, 1e300 would leave no room in the message for its key.
            Unexpected::Float(number) => format!("floating point {number:?}"),
            Unexpected::Seq => "a list".to_owned(),
            Unexpected::Map => "an object".to_owned(),
            other => other.to_string().replace('`', ""),
        };
        let expected = match expected.to_string().as_str() {
            "a sequence" => "a list".to_owned(),
            "u8" => "an integer from 0 to 255".to_owned(),
            "u16" => "an integer from 0 to 65535".to_owned(),
            "u32" => "an integer from 0 to 4294967295".to_owned(),
            "u64" | "usize" => "an integer of 0 or more".to_owned(),
            "i32" | "i64" => "an integer".to_owned(),
            other if other == "a map" || other.starts_with("struct ") => "an object".to_owned(),
            other => other.to_owned(),
        };
        Self { code: Code::DECODING, cause: format!("expected {expected}, not {found}"), path: None }
    }
}

impl de::Error for DecodeError {
    fn custom<T: Display>(cause: T) -> Self {
        Self { code: Code::INVALID_CONFIG, cause: cause.to_string(), path: None }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::mismatch(found, expected)
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self { code: Code::INVALID_CONFIG, ..Self::mismatch(found, expected) }
    }

    fn missing_field(field: &'static str) -> Self {
        Self::custom(format_args!("{field:?} is required"))
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        let known: Vec<_> = known.iter().copied().filter(|name| !name.is_empty()).collect();
        Self::custom(format_args!("{} is not one of {}", quote(variant), known.join(", ")))
    }
}

#[derive(Clone, Copy)]
struct Node<'a> {
    value: &'a Value,
    path: &'a Path<'a>,
    findings: Option<&'a RefCell<Vec<Finding>>>,
}

impl<'a> Node<'a> {
    fn child<'de, S: DeserializeSeed<'de>>(
        self,
        seed: S,
        value: &Value,
        path: &Path<'_>,
    ) -> Result<S::Value, DecodeError> {
        seed.deserialize(Node { value, path, findings: self.findings })
            .map_err(|error| DecodeError { path: error.path.or_else(|| Some(path.to_string())), ..error })
    }

    /// The members that name one of `fields`, under the field's own spelling, each field once.
    fn fields(self, object: &'a Object, fields: &'static [&'static str]) -> Vec<(&'a str, Cow<'a, Value>)> {
        let mut matched: Vec<(&str, Cow<'_, Value>)> = Vec::new();
        for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
            let exact = fields.iter().find(|field| *field == key);
            let Some(&field) = exact.or_else(|| fields.iter().find(|field| field.eq_ignore_ascii_case(key))) else {
                self.note_unknown(key, fields);
                continue;
            };
            match matched.iter_mut().find(|(name, _)| *name == field) {
                Some((_, earlier)) => merge(earlier.to_mut(), value.clone()),
                None => matched.push((field, Cow::Borrowed(value))),
            }
        }
        matched
    }

    fn note_unknown(self, key: &str, fields: &[&str]) {
        if let Some(findings) = self.findings
            && !STANDARD_KEYS.iter().any(|standard| standard.eq_ignore_ascii_case(key))
            && let Some(meant) = closest(key, fields.iter().copied())
        {
            let path = quote(Path::Key(self.path, key).to_string());
            findings.borrow_mut().push(Finding::warning(format!("key {path} is ignored; did you mean {meant:?}?")));
        }
    }

    fn visit_members<'de, V: Visitor<'de>>(
        self,
        members: Vec<(&'a str, Cow<'a, Value>)>,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        visitor.visit_map(Members { parent: self, rest: members.into_iter(), current: None })
    }
}

/// A `null` that is not a struct's member, such as a list's item, is Go's zero value.
macro_rules! null_is_zero {
    ($visit:ident($zero:expr): $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
            if self.value.is_null() { visitor.$visit($zero) } else { self.deserialize_any(visitor) }
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Node<'_> {
    type Error = DecodeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(value), _) => visitor.visit_u64(value),
                (_, Some(value)) => visitor.visit_i64(value),
                _ => visitor.visit_f64(number.as_f64().unwrap_or_default()),
            },
            Value::String(text) => visitor.visit_str(text),
            Value::Array(items) => visitor.visit_seq(Items { parent: self, rest: items.iter().enumerate() }),
            Value::Object(object) => {
                let members = object.iter().map(|(key, value)| (key.as_str(), Cow::Borrowed(value)));
                self.visit_members(members.collect(), visitor)
            }
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        match self.value {
            Value::Object(object) => self.visit_members(self.fields(object, fields), visitor),
            Value::Null => self.visit_members(Vec::new(), visitor),
            // serde would fill a struct from a list, by position.
            Value::Array(_) => Err(DecodeError::mismatch(Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let variant = <String as de::Deserialize>::deserialize(self)?;
        visitor.visit_enum(StrDeserializer::new(&variant))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        visitor.visit_newtype_struct(self)
    }

    null_is_zero!(visit_str(""): deserialize_str deserialize_string);
    null_is_zero!(visit_bool(false): deserialize_bool);
    null_is_zero!(visit_u64(0): deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    null_is_zero!(visit_i64(0): deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);

    serde::forward_to_deserialize_any! {
        f32 f64 char bytes byte_buf unit unit_struct seq tuple tuple_struct map identifier ignored_any
    }
}

struct Items<'a> {
    parent: Node<'a>,
    rest: std::iter::Enumerate<std::slice::Iter<'a, Value>>,
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = DecodeError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, DecodeError> {
        let parent = self.parent;
        self.rest.next().map(|(index, item)| parent.child(seed, item, &Path::Index(parent.path, index))).transpose()
    }
}

struct Members<'a> {
    parent: Node<'a>,
    rest: std::vec::IntoIter<(&'a str, Cow<'a, Value>)>,
    current: Option<(&'a str, Cow<'a, Value>)>,
}

impl<'de> MapAccess<'de> for Members<'_> {
    type Error = DecodeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, DecodeError> {
        self.current = self.rest.next();
        self.current.as_ref().map(|(key, _)| seed.deserialize(StrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, DecodeError> {
        let (key, value) = self.current.take().ok_or_else(|| de::Error::custom("a value was read before its key"))?;
        self.parent.child(seed, &value, &Path::Key(self.parent.path, key))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Mapping {
        host_port: u16,
        protocol: String,
    }

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Config {
        master: String,
        snat: Option<bool>,
        first: Mapping,
        port_mappings: Vec<Mapping>,
        sysctl: BTreeMap<String, String>,
    }

    #[test]
    fn keys_match_in_any_case_at_any_depth_but_map_keys_keep_theirs() {
        let value = json!({"MASTER": "a", "PortMappings": [{"HostPort": 80}], "sysctl": {"Net.A": "1"}, "snat": null});
        let expected = Config {
            master: "a".into(),
            port_mappings: vec![Mapping { host_port: 80, ..Mapping::default() }],
            sysctl: [("Net.A".into(), "1".into())].into(),
            ..Config::default()
        };
        assert_eq!(decode(&value), Ok(expected));
    }

    #[test]
    fn the_later_spelling_wins_and_objects_merge() {
        let value = json!({"master": "a", "Master": "b", "first": {"hostPort": 1}, "FIRST": {"protocol": "udp"}});
        let config: Config = decode(&value).unwrap();
        assert_eq!((config.master.as_str(), config.first), ("b", Mapping { host_port: 1, protocol: "udp".into() }));
    }

    #[test]
    fn nothing_is_coerced_and_the_error_has_the_path() {
        for (port, found) in [(json!("80"), "the string \"80\""), (json!(80.0), "floating point 80.0")] {
            let error = decode::<Config>(&json!({"portMappings": [{}, {"hostPort": port}]})).unwrap_err();
            let message = format!("expected an integer from 0 to 65535, not {found} (in \"portMappings[1].hostPort\")");
            assert_eq!(error, Error::new(Code::DECODING, message));
        }
        assert_eq!(decode::<Config>(&json!(["a"])).unwrap_err().msg, "expected an object, not a list");
    }

    #[test]
    fn a_misspelt_key_changes_nothing_and_draws_a_warning() {
        let mut findings = Vec::new();
        let config: Config = decode_noting(&json!({"mastr": "a", "other": 1}), "ipam", &mut findings).unwrap();
        assert_eq!(config, Config::default());
        assert_eq!(findings, [Finding::warning(r#"key "ipam.mastr" is ignored; did you mean "master"?"#)]);
    }
}
