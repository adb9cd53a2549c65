//! The part of Go's `encoding/gob` that `net/rpc` needs: streams of structs that describe their own types.
//!
//! A stream is a series of length-prefixed messages. Each either defines a type, under a number that the sender
//! picks, or carries a value. Fields are matched by name and zero values are left out.

mod decode;
mod encode;

pub(crate) use decode::{Decoder, Malformed};
pub(crate) use encode::{Encoder, Type};

/// The type numbers that every stream knows.
mod id {
    pub(super) const BOOL: i64 = 1;
    pub(super) const INT: i64 = 2;
    pub(super) const UINT: i64 = 3;
    pub(super) const FLOAT: i64 = 4;
    pub(super) const BYTES: i64 = 5;
    pub(super) const STRING: i64 = 6;
    pub(super) const FIRST_DEFINED: i64 = 65;
}

/// A value of any type. Go's strings are arbitrary bytes, so they share a variant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Value {
    /// A field that was not sent. It reads as the zero of whatever type is asked for.
    Zero,
    Int(i64),
    Uint(u64),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Struct(Vec<(String, Value)>),
}

impl Value {
    pub(crate) fn record<const N: usize>(fields: [(&str, Value); N]) -> Self {
        Self::Struct(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    pub(crate) fn field(&self, name: &str) -> &Self {
        let Self::Struct(fields) = self else { return &Self::Zero };
        fields.iter().find(|(known, _)| known == name).map_or(&Self::Zero, |(_, value)| value)
    }

    pub(crate) fn int(&self) -> i64 {
        if let Self::Int(number) = self { *number } else { 0 }
    }

    pub(crate) fn uint(&self) -> u64 {
        if let Self::Uint(number) = self { *number } else { 0 }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        if let Self::Bytes(bytes) = self { bytes } else { &[] }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    pub(crate) fn list(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    fn is_zero(&self) -> bool {
        match self {
            Self::Zero | Self::Int(0) | Self::Uint(0) => true,
            Self::Bytes(bytes) => bytes.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Int(_) | Self::Uint(_) | Self::Struct(_) => false,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Bytes(text.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const POINT: Type = Type::Struct("Point", &[("X", Type::Int), ("Y", Type::Int)]);
    const SHAPE: Type = Type::Struct(
        "Shape",
        &[("Name", Type::String), ("Serial", Type::Uint), ("Origin", POINT), ("Corners", Type::Slice(&POINT))],
    );

    /// The worked example in the documentation of Go's package: `Point{22, 33}`.
    const GO_EXAMPLE: &[u8] = b"\x1f\xff\x81\x03\x01\x01\x05Point\x01\xff\x82\x00\x01\x02\x01\x01X\x01\x04\x00\
        \x01\x01Y\x01\x04\x00\x00\x00\x07\xff\x82\x01\x2c\x01\x42\x00";

    fn point((x, y): (i64, i64)) -> Value {
        Value::record([("X", Value::Int(x)), ("Y", Value::Int(y))])
    }

    fn coordinates(point: &Value) -> (i64, i64) {
        (point.field("X").int(), point.field("Y").int())
    }

    fn encoded(values: &[(&Type, &Value)]) -> Vec<u8> {
        let mut encoder = Encoder::default();
        values.iter().for_each(|(kind, value)| encoder.push(kind, value));
        encoder.finish()
    }

    fn decoded(stream: &[u8], chunk: usize) -> Result<Vec<Value>, Malformed> {
        let (mut decoder, mut values) = (Decoder::default(), Vec::new());
        for bytes in stream.chunks(chunk) {
            decoder.feed(bytes);
            while let Some(value) = decoder.next()? {
                values.push(value);
            }
        }
        Ok(values)
    }

    #[test]
    fn the_example_in_gos_documentation_is_written_and_read_to_the_byte() {
        assert_eq!(encoded(&[(&POINT, &point((22, 33)))]), GO_EXAMPLE);
        assert_eq!(decoded(GO_EXAMPLE, 100).unwrap(), [point((22, 33))]);
    }

    #[test]
    fn a_huge_message_is_refused_from_its_length_alone() {
        assert_eq!(decoded(b"\xfc\x7f\xff\xff\xff", 100), Err(Malformed::TooLarge));
    }

    #[test]
    fn a_type_that_contains_itself_cannot_overflow_the_stack() {
        let mut stream = b"\x0f\xff\x81\x03\x02\x01\x01\x01X\x01\xff\x82\x00\x00\x00".to_vec();
        stream[0] = u8::try_from(stream.len() - 1).unwrap();
        stream.extend(b"\xfe\x27\x12\xff\x82");
        stream.extend([1; 10_000]);
        assert_eq!(decoded(&stream, 100), Err(Malformed::TooLarge));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn values_survive_the_trip_however_the_stream_is_cut(
            name: Vec<u8>, serial: u64, origin: (i64, i64), corners: Vec<(i64, i64)>, chunk in 1..200usize,
        ) {
            let shape = Value::record([
                ("Name", Value::Bytes(name.clone())),
                ("Serial", Value::Uint(serial)),
                ("Origin", point(origin)),
                ("Corners", Value::List(corners.iter().copied().map(point).collect())),
            ]);
            let values = decoded(&encoded(&[(&SHAPE, &shape), (&POINT, &point((0, -1)))]), chunk).unwrap();
            prop_assert_eq!(values.len(), 2);
            prop_assert_eq!(values[0].field("Name").bytes(), name);
            prop_assert_eq!(values[0].field("Serial").uint(), serial);
            prop_assert_eq!(coordinates(values[0].field("Origin")), origin);
            prop_assert_eq!(values[0].field("Corners").list().iter().map(coordinates).collect::<Vec<_>>(), corners);
            prop_assert_eq!(coordinates(&values[1]), (0, -1));
        }

        #[test]
        fn a_truncated_stream_yields_no_value(end in 1..GO_EXAMPLE.len()) {
            prop_assert_eq!(decoded(&GO_EXAMPLE[..end], 7), Ok(vec![]));
        }

        #[test]
        fn a_damaged_stream_reads_the_same_whole_or_byte_by_byte(
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..5),
        ) {
            let shape = Value::record([("Name", "square".into()), ("Corners", Value::List(vec![point((1, 2)); 4]))]);
            let mut stream = encoded(&[(&SHAPE, &shape)]);
            for (index, byte) in damage {
                *index.get_mut(&mut stream) = byte;
            }
            prop_assert_eq!(decoded(&stream, 1), decoded(&stream, stream.len()));
        }
    }
}
