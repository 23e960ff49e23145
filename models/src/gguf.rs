//! Reads GGUF files, whole or split, and encodes their headers.

use std::path::{Path, PathBuf};

use tensorkiln_ir::{DType, Format, Type};

pub use crate::metadata::{Field, Metadata, Reader};
use crate::tensors::map;
use crate::{Error, Result, Stored, Tensors};

const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;
/// The most keys, and the most tensors, in a file. Real ones have a few thousand at most.
const MAX_ENTRIES: u64 = 1 << 18;
const FLOATS: [(u32, DType); 4] = [
    (0, DType::F32),
    (1, DType::F16),
    (26, DType::I32),
    (30, DType::BF16),
];

/// A model in GGUF's terms.
#[derive(Clone, Default)]
pub struct Gguf {
    /// Its settings and its vocabulary.
    pub metadata: Metadata,
    /// Its tensors. Shapes are row-major, the reverse of the file's order.
    pub tensors: Tensors,
    /// The files that it was read from.
    pub files: Vec<PathBuf>,
}

impl Gguf {
    /// Maps a file, or all the parts of a split model, given any of them. No tensor is read.
    pub fn open(path: &Path) -> Result<Self> {
        let mut whole = Gguf::default();
        let paths = parts(path);
        for (index, part) in paths.iter().enumerate() {
            if paths.len() > 1 && !part.exists() {
                let reason = format!("part {} of {} is missing", index + 1, paths.len());
                return Err(Error::file(part, reason));
            }
            let metadata = read(part, &mut whole.tensors)?;
            if index == 0 {
                whole.metadata = metadata;
            }
        }
        let count: usize = whole.metadata.get("split.count")?.unwrap_or(1);
        if count > paths.len() {
            let reason = format!(
                "this is one of {count} parts, whose names must end like `-00001-of-{count:05}.gguf`"
            );
            return Err(Error::file(path, reason));
        }
        whole.files = paths;
        Ok(whole)
    }
}

/// All the parts if `path` ends like `-00002-of-00003.gguf`, or else `path` alone.
pub(crate) fn parts(path: &Path) -> Vec<PathBuf> {
    numbered_parts(path).unwrap_or_else(|| vec![path.into()])
}

fn numbered_parts(path: &Path) -> Option<Vec<PathBuf>> {
    let name = path.file_name()?.to_str()?.strip_suffix(".gguf")?;
    let (rest, total) = name.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let number = |text: &str| text.parse::<u16>().ok().filter(|_| text.len() == 5);
    let count = number(index).and(number(total))?;
    let part = |index| path.with_file_name(format!("{stem}-{index:05}-of-{total}.gguf"));
    (count > 0).then(|| (1..=count).map(part).collect())
}

/// Adds one file's tensors to `tensors`, and returns its metadata.
fn read(path: &Path, tensors: &mut Tensors) -> Result<Metadata> {
    let map = map(path)?;
    let fault = |reason: String| Error::file(path, reason);
    let damaged = || fault("the header is truncated or damaged".into());
    let Some(mut reader) = map.strip_prefix(MAGIC).map(Reader) else {
        return Err(fault("this is not a GGUF file".into()));
    };
    match reader.field::<u32>().ok_or_else(damaged)? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => return Err(fault("big-endian GGUF is not supported".into())),
        version => return Err(fault(format!("GGUF version {version} is not supported"))),
    }
    let mut count = || {
        let count = reader.field().filter(|&count: &u64| count <= MAX_ENTRIES);
        count.ok_or_else(damaged)
    };
    let (tensor_count, key_count) = (count()?, count()?);
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        metadata.read_entry(&mut reader).ok_or_else(damaged)?;
    }
    let entries = (0..tensor_count).map(|_| tensor_entry(&mut reader));
    let entries: Vec<_> = entries.collect::<Option<_>>().ok_or_else(damaged)?;

    let start = (map.len() - reader.0.len()).next_multiple_of(alignment(&metadata)?);
    for (name, shape, id, offset) in entries {
        let fault = |reason: String| fault(format!("the tensor `{name}` {reason}"));
        let unknown = || fault(format!("has format number {id}, which is not supported"));
        let (_, dtype) = dtypes().find(|row| row.0 == id).ok_or_else(unknown)?;
        let stored = Stored::mapped(Type::new(dtype, shape), &map, start.saturating_add(offset));
        let earlier = tensors.0.insert(name.clone(), stored.map_err(fault)?);
        if earlier.is_some() {
            return Err(fault("is listed twice".into()));
        }
    }
    Ok(metadata)
}

/// A tensor's name, shape, format number and offset.
fn tensor_entry(reader: &mut Reader<'_>) -> Option<(String, Vec<usize>, u32, usize)> {
    let size = |reader: &mut Reader<'_>| usize::try_from(reader.field::<u64>()?).ok();
    let name = reader.field()?;
    let rank = reader.field().filter(|&rank: &u32| rank <= 4)?;
    let mut shape: Vec<usize> = (0..rank).map(|_| size(reader)).collect::<Option<_>>()?;
    shape.reverse();
    Some((name, shape, reader.field()?, size(reader)?))
}

/// Every element type with its number in a file.
fn dtypes() -> impl Iterator<Item = (u32, DType)> {
    let quantized = Format::all().map(|format| (format.gguf_id(), DType::Quantized(format)));
    FLOATS.into_iter().chain(quantized)
}

/// The multiple of bytes at which each tensor starts.
pub fn alignment(metadata: &Metadata) -> Result<usize> {
    match metadata.get::<u32>("general.alignment")? {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(0) => Err(Error::Invalid("`general.alignment` is 0".into())),
        Some(alignment) => Ok(alignment as usize),
    }
}

/// The header of a file whose tensors follow in this order. It and each of them are to be padded
/// to the [`alignment`].
pub fn header(metadata: &Metadata, tensors: &[(&String, Type)]) -> Result<Vec<u8>> {
    let mut out = MAGIC.to_vec();
    3u32.write(&mut out);
    (tensors.len() as u64).write(&mut out);
    (metadata.keys().len() as u64).write(&mut out);
    metadata.write_entries(&mut out);
    let mut offset = 0;
    for (name, ty) in tensors {
        name.write(&mut out);
        ty.shape.len().write(&mut out);
        for dim in ty.shape.iter().rev() {
            (dim.bound as u64).write(&mut out);
        }
        let id = dtypes().find(|row| row.1 == ty.dtype).map(|row| row.0);
        id.unwrap_or_default().write(&mut out);
        (offset as u64).write(&mut out);
        offset += ty.bytes().next_multiple_of(alignment(metadata)?);
    }
    Ok(out)
}
