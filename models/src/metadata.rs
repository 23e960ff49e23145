//! GGUF's typed keys and values.

use indexmap::IndexMap;

use crate::{Error, Result};

const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The settings of a model, in GGUF's terms. A value stays encoded until it is asked for.
///
/// ```
/// let mut metadata = tensorkiln_models::gguf::Metadata::default();
/// metadata.set("llama.block_count", 30u32);
/// assert_eq!(metadata.require::<usize>("llama.block_count")?, 30);
/// assert_eq!(metadata.get::<Vec<String>>("tokenizer.ggml.tokens")?, None);
/// # Ok::<(), tensorkiln_models::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Metadata(IndexMap<String, (u32, Vec<u8>)>);

impl Metadata {
    /// The value of `key`, if it has one. Integers of any width convert, to floats too.
    pub fn get<T: Field>(&self, key: &str) -> Result<Option<T>> {
        let decode = |(kind, bytes): &(u32, Vec<u8>)| {
            let wrong = || Error::Invalid(format!("the setting `{key}` is not {}", T::NAME));
            T::read(*kind, &mut Reader(bytes)).ok_or_else(wrong)
        };
        self.0.get(key).map(decode).transpose()
    }

    /// The value of `key`, which must have one.
    pub fn require<T: Field>(&self, key: &str) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| Error::Invalid(format!("the setting `{key}` is missing")))
    }

    /// Adds or replaces a value.
    pub fn set<T: Field>(&mut self, key: &str, value: T) {
        let mut bytes = Vec::new();
        value.write(&mut bytes);
        self.0.insert(key.into(), (T::KIND, bytes));
    }

    /// Drops the keys that start with `prefix`.
    pub fn remove(&mut self, prefix: &str) {
        self.0.retain(|key, _| !key.starts_with(prefix));
    }

    /// The keys, in the file's order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Reads one key and its value.
    pub(crate) fn read_entry(&mut self, reader: &mut Reader<'_>) -> Option<()> {
        let (key, kind) = (reader.field()?, reader.field()?);
        let start = reader.0;
        reader.skip(kind, 0)?;
        let bytes = start[..start.len() - reader.0.len()].to_vec();
        self.0.insert(key, (kind, bytes)).is_none().then_some(())
    }

    pub(crate) fn write_entries(&self, out: &mut Vec<u8>) {
        for (key, (kind, bytes)) in &self.0 {
            key.write(out);
            kind.write(out);
            out.extend(bytes);
        }
    }
}

/// The bytes of a GGUF header that are still to be read.
#[derive(Debug)]
pub struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn field<T: Field>(&mut self) -> Option<T> {
        T::read(T::KIND, self)
    }

    fn take(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N as u64)?.try_into().ok()
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let length = self.field()?;
        self.take(length)
    }

    fn skip(&mut self, kind: u32, depth: usize) -> Option<()> {
        let size = |kind| [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8].get(kind as usize);
        match kind {
            STRING => self.counted().map(drop),
            ARRAY if depth < 4 => {
                let (kind, count): (u32, u64) = (self.field()?, self.field()?);
                match *size(kind)? {
                    0 if count > self.0.len() as u64 / 8 => None,
                    0 => (0..count).try_for_each(|_| self.skip(kind, depth + 1)),
                    size => self.take(count.checked_mul(size)?).map(drop),
                }
            }
            ARRAY => None,
            _ => self.take(*size(kind)?).map(drop),
        }
    }

    fn integer(&mut self, kind: u32) -> Option<i128> {
        Some(match kind {
            0 | BOOL => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            _ => return None,
        })
    }

    fn float(&mut self, kind: u32) -> Option<f64> {
        Some(match kind {
            6 => f32::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?),
            _ => self.integer(kind)? as f64,
        })
    }
}

/// A Rust type that [`Metadata`] holds: `bool`, `String`, a number, or a `Vec` of these.
pub trait Field: Sized {
    /// The GGUF type that it is written as. `usize` is written as `u32`, and `f64` as `f32`.
    const KIND: u32;
    /// What an error calls it.
    const NAME: &str;
    /// Reads a value of the GGUF type `kind`, if that converts to this type.
    fn read(kind: u32, reader: &mut Reader<'_>) -> Option<Self>;
    /// Appends its encoding.
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($name:literal, $read:expr, $($rust:ty as $stored:ty = $kind:literal),*) => {$(
        impl Field for $rust {
            const KIND: u32 = $kind;
            const NAME: &str = $name;

            fn read(kind: u32, reader: &mut Reader<'_>) -> Option<Self> {
                $read(reader, kind)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend((*self as $stored).to_le_bytes());
            }
        }
    )*};
}

numbers!(
    "an integer in range",
    |reader: &mut Reader<'_>, kind| reader.integer(kind)?.try_into().ok(),
    u8 as u8 = 0,
    u32 as u32 = 4,
    usize as u32 = 4,
    i32 as i32 = 5,
    u64 as u64 = 10,
    i64 as i64 = 11
);
numbers!(
    "a number",
    |reader: &mut Reader<'_>, kind| reader.float(kind).map(|value| value as Self),
    f32 as f32 = 6,
    f64 as f32 = 6
);
numbers!(
    "true or false",
    |reader: &mut Reader<'_>, kind| reader.integer(kind).map(|value| value != 0),
    bool as u8 = 7
);

impl Field for String {
    const KIND: u32 = STRING;
    const NAME: &str = "a string";

    fn read(kind: u32, reader: &mut Reader<'_>) -> Option<Self> {
        let bytes = reader.counted().filter(|_| kind == STRING)?;
        Some(String::from_utf8_lossy(bytes).into())
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const KIND: u32 = ARRAY;
    const NAME: &str = "an array of the expected type";

    fn read(kind: u32, reader: &mut Reader<'_>) -> Option<Self> {
        let element = reader.field().filter(|_| kind == ARRAY)?;
        let count: u64 = reader.field()?;
        (0..count).map(|_| T::read(element, reader)).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        T::KIND.write(out);
        (self.len() as u64).write(out);
        self.iter().for_each(|element| element.write(out));
    }
}
