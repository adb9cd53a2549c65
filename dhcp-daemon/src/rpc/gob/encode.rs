//! Writes values, each preceded by the definitions that the stream has not yet seen.

use super::{Value, id};

/// The Go type that a value is sent as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Type {
    Int,
    Uint,
    Bytes,
    String,
    Slice(&'static Type),
    Struct(&'static str, &'static [(&'static str, Type)]),
}

// A definition is itself a struct, of types that every stream knows.
const COMMON: Type = Type::Struct("CommonType", &[("Name", Type::String), ("Id", Type::Int)]);
const DEFINITION: Type = Type::Struct(
    "wireType",
    &[
        ("ArrayT", Type::Struct("arrayType", &[])),
        ("SliceT", Type::Struct("sliceType", &[("CommonType", COMMON), ("Elem", Type::Int)])),
        ("StructT", Type::Struct("structType", &[("CommonType", COMMON), ("Field", Type::Slice(&COMMON))])),
    ],
);

#[derive(Default)]
pub(crate) struct Encoder {
    defined: Vec<Type>,
    stream: Vec<u8>,
}

impl Encoder {
    /// Appends `value` as the struct type `kind`. Fields that `value` lacks are zero.
    pub(crate) fn push(&mut self, kind: &Type, value: &Value) {
        let number = self.define(kind);
        self.message(number, kind, value);
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        self.stream
    }

    fn define(&mut self, kind: &Type) -> i64 {
        if let Some((number, _)) = (id::FIRST_DEFINED..).zip(&self.defined).find(|(_, known)| *known == kind) {
            return number;
        }
        let named = |name: &str, number| Value::record([("Name", name.into()), ("Id", Value::Int(number))]);
        let (variant, name, content) = match kind {
            Type::Int => return id::INT,
            Type::Uint => return id::UINT,
            Type::Bytes => return id::BYTES,
            Type::String => return id::STRING,
            Type::Slice(item) => ("SliceT", "", ("Elem", Value::Int(self.define(item)))),
            Type::Struct(name, fields) => {
                let fields = fields.iter().map(|(name, kind)| named(name, self.define(kind))).collect();
                ("StructT", *name, ("Field", Value::List(fields)))
            }
        };
        let number = id::FIRST_DEFINED + self.defined.len() as i64;
        self.defined.push(*kind);
        let definition = Value::record([(variant, Value::record([("CommonType", named(name, number)), content]))]);
        self.message(-number, &DEFINITION, &definition);
        number
    }

    fn message(&mut self, number: i64, kind: &Type, value: &Value) {
        let mut body = Vec::new();
        int(&mut body, number);
        write(&mut body, kind, value);
        uint(&mut self.stream, body.len() as u64);
        self.stream.append(&mut body);
    }
}

fn write(out: &mut Vec<u8>, kind: &Type, value: &Value) {
    match kind {
        Type::Int => int(out, value.int()),
        Type::Uint => uint(out, value.uint()),
        Type::Bytes | Type::String => {
            uint(out, value.bytes().len() as u64);
            out.extend_from_slice(value.bytes());
        }
        Type::Slice(item_kind) => {
            uint(out, value.list().len() as u64);
            value.list().iter().for_each(|item| write(out, item_kind, item));
        }
        Type::Struct(_, fields) => {
            let mut previous = 0;
            for (position, (name, field_kind)) in (1..).zip(*fields) {
                let field = value.field(name);
                if !field.is_zero() {
                    uint(out, position - previous);
                    write(out, field_kind, field);
                    previous = position;
                }
            }
            out.push(0);
        }
    }
}

/// One byte below 128; otherwise the negated byte count, then the bytes, high first.
fn uint(out: &mut Vec<u8>, number: u64) {
    if number < 128 {
        return out.push(number as u8);
    }
    let bytes = &number.to_be_bytes()[number.leading_zeros() as usize / 8..];
    out.push((bytes.len() as u8).wrapping_neg());
    out.extend_from_slice(bytes);
}

/// The lowest bit says that the rest is complemented.
fn int(out: &mut Vec<u8>, number: i64) {
    uint(out, ((number << 1) ^ (number >> 63)).cast_unsigned());
}
