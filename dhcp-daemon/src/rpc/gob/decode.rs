//! Reads values by the sender's own definitions, so that fields added by a newer peer do no harm.

use std::collections::HashMap;

use super::{Value, id};

/// The 4 MiB that a network configuration may have, and room for the other arguments.
const MAX_MESSAGE: u64 = 5 << 20;
const MAX_TYPES: usize = 256;
/// Definitions are kept for as long as the stream lasts.
const MAX_FIELDS: u64 = 128;
const MAX_NAME: usize = 64;
const MAX_DEPTH: usize = 32;
/// One byte on the wire can become a whole `Value`, so their number needs a limit of its own.
const MAX_VALUES: usize = 65_536;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("a gob message ends in the middle of a value")]
    Truncated,
    #[error("a gob message is too large or too deeply nested")]
    TooLarge,
    #[error("a gob number has more than 8 bytes")]
    Number,
    #[error("gob type {0} is not defined, or not one that the protocol uses")]
    Type(i64),
    #[error("a gob struct has a field that its type lacks")]
    Field,
}

enum Definition {
    Slice(i64),
    Map(i64, i64),
    Struct(Vec<(String, i64)>),
    /// A type that marshals itself to bytes.
    Opaque,
}

#[derive(Default)]
pub(crate) struct Decoder {
    types: HashMap<i64, Definition>,
    pending: Vec<u8>,
}

impl Decoder {
    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
    }

    /// The next value, or `None` until enough has been fed.
    pub(crate) fn next(&mut self) -> Result<Option<Value>, Malformed> {
        loop {
            let mut stream = Cursor { rest: &self.pending, values: 0 };
            let length = match stream.uint() {
                Err(Malformed::Truncated) => return Ok(None),
                Ok(length) if length > MAX_MESSAGE => return Err(Malformed::TooLarge),
                length => length?,
            };
            let Ok(body) = stream.take(length) else { return Ok(None) };
            let consumed = self.pending.len() - stream.rest.len();
            let mut message = Cursor { rest: body, values: 0 };
            let number = message.int()?;
            let value = if number >= 0 {
                Some(message.value(&self.types, number, 0)?)
            } else if self.types.len() < MAX_TYPES {
                let number = number.saturating_neg();
                self.types.insert(number, message.definition(number)?);
                None
            } else {
                return Err(Malformed::TooLarge);
            };
            self.pending.drain(..consumed);
            if value.is_some() {
                return Ok(value);
            }
        }
    }
}

struct Cursor<'a> {
    rest: &'a [u8],
    values: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, length: u64) -> Result<&'a [u8], Malformed> {
        let length = usize::try_from(length).map_err(|_| Malformed::Truncated)?;
        self.rest.split_off(..length).ok_or(Malformed::Truncated)
    }

    fn uint(&mut self) -> Result<u64, Malformed> {
        match self.take(1)?[0] {
            small @ 0..128 => Ok(small.into()),
            128..248 => Err(Malformed::Number),
            negated => Ok(self.take(negated.wrapping_neg().into())?.iter().fold(0, |n, &b| n << 8 | u64::from(b))),
        }
    }

    fn int(&mut self) -> Result<i64, Malformed> {
        let folded = self.uint()?;
        Ok((folded >> 1).cast_signed() ^ -(folded & 1).cast_signed())
    }

    fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.uint()?;
        self.take(length)
    }

    fn count(&mut self) -> Result<(), Malformed> {
        self.values += 1;
        if self.values > MAX_VALUES { Err(Malformed::TooLarge) } else { Ok(()) }
    }

    /// Calls `read` with the index of each field that a struct carries.
    fn fields(&mut self, mut read: impl FnMut(&mut Self, usize) -> Result<(), Malformed>) -> Result<(), Malformed> {
        let mut position = 0_usize;
        loop {
            let step = usize::try_from(self.uint()?).map_err(|_| Malformed::Field)?;
            if step == 0 {
                return Ok(());
            }
            position = position.checked_add(step).ok_or(Malformed::Field)?;
            read(self, position - 1)?;
        }
    }

    fn value(&mut self, types: &HashMap<i64, Definition>, number: i64, depth: usize) -> Result<Value, Malformed> {
        self.count()?;
        if depth > MAX_DEPTH {
            return Err(Malformed::TooLarge);
        }
        let inner = |cursor: &mut Self, number| cursor.value(types, number, depth + 1);
        match (number, types.get(&number)) {
            (id::INT, _) => self.int().map(Value::Int),
            (id::BOOL | id::UINT | id::FLOAT, _) => self.uint().map(Value::Uint),
            (id::BYTES | id::STRING, _) | (_, Some(Definition::Opaque)) => Ok(Value::Bytes(self.bytes()?.to_vec())),
            (_, Some(&Definition::Slice(item))) => {
                (0..self.uint()?).map(|_| inner(self, item)).collect::<Result<_, _>>().map(Value::List)
            }
            (_, Some(&Definition::Map(key, item))) => (0..self.uint()?)
                .map(|_| Ok(Value::List(vec![inner(self, key)?, inner(self, item)?])))
                .collect::<Result<_, _>>()
                .map(Value::List),
            (_, Some(Definition::Struct(known))) => {
                let mut fields = Vec::new();
                self.fields(|cursor, index| {
                    let (name, number) = known.get(index).ok_or(Malformed::Field)?;
                    fields.push((name.clone(), inner(cursor, *number)?));
                    Ok(())
                })?;
                Ok(Value::Struct(fields))
            }
            (_, None) => Err(Malformed::Type(number)),
        }
    }

    /// Go's `wireType`: a struct with one field set, which tells the kind.
    fn definition(&mut self, number: i64) -> Result<Definition, Malformed> {
        const ARRAY: usize = 0;
        const SLICE: usize = 1;
        const STRUCT: usize = 2;
        const MAP: usize = 3;
        let mut definition = None;
        self.fields(|cursor, kind| {
            let (mut fields, mut numbers) = (Vec::new(), [0; 2]);
            cursor.fields(|cursor, index| {
                match (kind, index) {
                    (_, 0) => drop(cursor.named()?),
                    (STRUCT, 1) => match cursor.uint()? {
                        count @ ..=MAX_FIELDS => {
                            fields = (0..count).map(|_| cursor.named()).collect::<Result<_, _>>()?
                        }
                        _ => return Err(Malformed::TooLarge),
                    },
                    (ARRAY | SLICE | MAP, 1 | 2) => numbers[index - 1] = cursor.int()?,
                    _ => return Err(Malformed::Field),
                }
                Ok(())
            })?;
            definition = Some(match kind {
                ARRAY | SLICE => Definition::Slice(numbers[0]),
                STRUCT => Definition::Struct(fields),
                MAP => Definition::Map(numbers[0], numbers[1]),
                _ => Definition::Opaque,
            });
            Ok(())
        })?;
        definition.ok_or(Malformed::Type(number))
    }

    /// A name and a type number, which is how both a type and a field are described.
    fn named(&mut self) -> Result<(String, i64), Malformed> {
        self.count()?;
        let (mut name, mut number) = (String::new(), 0);
        self.fields(|cursor, index| {
            match index {
                0 => name = String::from_utf8_lossy(cursor.bytes()?).chars().take(MAX_NAME).collect(),
                1 => number = cursor.int()?,
                _ => return Err(Malformed::Field),
            }
            Ok(())
        })?;
        Ok((name, number))
    }
}
