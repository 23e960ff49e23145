//! Named tensors that lie in mapped files, or are derived from those on first use.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use memmap2::Mmap;
use tensorkiln_ir::{DType, Type, Weights};

use crate::{Error, Result};

/// Maps a model's file. Refuses what failed downloads leave in a file's place.
pub(crate) fn map(path: &Path) -> Result<Arc<Mmap>> {
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    #[allow(unsafe_code)]
    // SAFETY: the mapping is read-only. A model must not be rewritten while it is open, and this
    // crate replaces files by renaming.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| Error::file(path, error))?;
    let start = map[..map.len().min(256)].trim_ascii().to_ascii_lowercase();
    let starts = |prefix: &str| start.starts_with(prefix.as_bytes());
    let reason = if map.is_empty() {
        "the file is empty; download it again"
    } else if starts("version https://git-lfs") {
        "this is a Git LFS pointer, not the model; run `git lfs pull`"
    } else if starts("<!doctype") || starts("<html") || starts("<?xml") {
        "this is an HTML or XML page, not the model; download it again"
    } else {
        return Ok(Arc::new(map));
    };
    Err(Error::file(path, reason))
}

#[derive(Clone)]
enum Data {
    Mapped(Arc<Mmap>, Range<usize>),
    /// How to compute the bytes, and the bytes once they have been read.
    Derived(Arc<dyn Fn() -> Vec<u8> + Send + Sync>, OnceLock<Vec<u8>>),
}

/// A tensor of a model.
#[derive(Clone)]
pub struct Stored {
    /// Its element type and row-major shape.
    pub ty: Type,
    data: Data,
}

impl Stored {
    /// The tensor at `start` in a file, or what is wrong with it.
    pub(crate) fn mapped(ty: Type, map: &Arc<Mmap>, start: usize) -> Result<Self, String> {
        let count = (ty.shape.iter()).try_fold(1usize, |count, dim| count.checked_mul(dim.bound));
        if count.is_none_or(|count| count == 0 || count > 1 << 40) {
            return Err(format!("has the impossible shape {:?}", ty.bounds()));
        }
        let width = ty.shape.last().map_or(1, |dim| dim.bound);
        if !width.is_multiple_of(ty.dtype.block()) {
            return Err(format!("has rows that are not whole {} blocks", ty.dtype));
        }
        let (end, length) = (start.saturating_add(ty.bytes()), map.len());
        if end > length {
            return Err(format!(
                "ends at byte {end}, but the file has {length}: it is truncated or damaged"
            ));
        }
        let data = Data::Mapped(map.clone(), start..end);
        Ok(Stored { ty, data })
    }

    /// A tensor whose bytes are computed when they are first read.
    pub(crate) fn lazy(ty: Type, bytes: impl Fn() -> Vec<u8> + Send + Sync + 'static) -> Self {
        let data = Data::Derived(Arc::new(bytes), OnceLock::new());
        Stored { ty, data }
    }

    /// A tensor with one axis.
    pub(crate) fn vector(values: Vec<f32>) -> Self {
        let ty = Type::new(DType::F32, [values.len()]);
        Stored::lazy(ty, move || encode_floats(DType::F32, &values))
    }

    /// A tensor of the float type `ty` that `derive` computes from this one when it is first read.
    pub(crate) fn derive(
        self,
        ty: Type,
        derive: impl Fn(Vec<f32>) -> Vec<f32> + Send + Sync + 'static,
    ) -> Self {
        Stored::lazy(ty.clone(), move || {
            let values = derive(self.values());
            self.release();
            encode_floats(ty.dtype, &values)
        })
    }

    /// The `f32` tensor of `function` of each element.
    pub(crate) fn mapped_by(self, function: fn(f32) -> f32) -> Self {
        let ty = Type::new(DType::F32, self.ty.shape.clone());
        self.derive(ty, move |values| values.into_iter().map(function).collect())
    }

    /// Without its axes of length 1.
    pub(crate) fn squeezed(mut self) -> Self {
        self.ty.shape.retain(|dim| dim.bound > 1);
        self
    }

    /// As a matrix with so many rows, if its elements make one.
    pub(crate) fn with_rows(mut self, rows: usize) -> Self {
        if self.ty.count().is_multiple_of(rows) {
            self.ty = Type::new(self.ty.dtype, [rows, self.ty.count() / rows]);
        }
        self
    }

    /// The entries of an axis that `choose` lists, given its length, if it has them all.
    pub(crate) fn picked(self, axis: usize, choose: impl Fn(usize) -> Vec<usize>) -> Option<Self> {
        let (bounds, mut ty) = (self.ty.bounds(), self.ty.clone());
        let length = *bounds.get(axis)?;
        let (chosen, size) = (
            choose(length),
            ty.dtype.bytes(bounds[axis + 1..].iter().product()),
        );
        ty.shape[axis] = chosen.len().into();
        (size > 0 && chosen.iter().all(|&entry| entry < length)).then(|| {
            Stored::lazy(ty, move || {
                // A clone, so that what a derived tensor computes is dropped again.
                let (whole, mut bytes) = (self.clone(), Vec::new());
                for entries in whole.bytes().chunks_exact(length * size) {
                    chosen
                        .iter()
                        .for_each(|entry| bytes.extend(&entries[entry * size..][..size]));
                }
                whole.release();
                bytes
            })
        })
    }

    /// With its last two axes exchanged, if it has two.
    pub(crate) fn transposed(self) -> Self {
        let (mut ty, bounds) = (self.ty.clone(), self.ty.bounds());
        let [.., rows, columns] = bounds[..] else {
            return self;
        };
        ty.shape[bounds.len() - 2..].reverse();
        self.transpose(ty, rows, columns)
    }

    /// `parts` along a new first axis, if they have one type.
    pub(crate) fn stack(parts: Vec<Stored>) -> Option<Self> {
        let mut ty = parts.first()?.ty.clone();
        parts.iter().all(|part| part.ty == ty).then(|| {
            ty.shape.insert(0, parts.len().into());
            Stored::lazy(ty, move || {
                let bytes = Vec::from_iter(parts.iter().map(Stored::bytes)).concat();
                parts.iter().for_each(Stored::release);
                bytes
            })
        })
    }

    /// A tensor of the type `ty` in which each matrix `[rows, columns]` of this one is transposed.
    pub(crate) fn transpose(self, ty: Type, rows: usize, columns: usize) -> Self {
        self.derive(ty, move |values| {
            let mut moved = Vec::with_capacity(values.len());
            for matrix in values.chunks_exact(rows * columns) {
                for column in 0..columns {
                    moved.extend(matrix[column..].iter().step_by(columns));
                }
            }
            moved
        })
    }

    /// Its elements as its type encodes them.
    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Mapped(map, range) => &map[range.clone()],
            Data::Derived(compute, bytes) => bytes.get_or_init(|| compute()),
        }
    }

    /// Its elements, decoded.
    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.ty.count()];
        self.ty.dtype.decode(self.bytes(), &mut values);
        values
    }

    /// Lets the system drop the file's pages from this process.
    pub(crate) fn release(&self) {
        #[cfg(unix)]
        if let Data::Mapped(map, range) = &self.data {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            #[allow(unsafe_code)]
            // SAFETY: the pages of a read-only file mapping come back unchanged when next read.
            let _ = unsafe { map.unchecked_advise_range(advice, range.start, range.len()) };
        }
    }
}

/// `values` in the float type `dtype`.
pub(crate) fn encode_floats(dtype: DType, values: &[f32]) -> Vec<u8> {
    let each = |encode: fn(f32) -> [u8; 2]| values.iter().flat_map(|&v| encode(v)).collect();
    match dtype {
        DType::F16 => each(|value| half::f16::from_f32(value).to_le_bytes()),
        DType::BF16 => each(|value| half::bf16::from_f32(value).to_le_bytes()),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}

/// A model's tensors by name, in the order of its files.
#[derive(Clone, Default)]
pub struct Tensors(pub IndexMap<String, Stored>);

impl Weights for Tensors {
    fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(Stored::bytes)
    }

    fn release(&self, name: &str) {
        self.0.get(name).map(Stored::release);
    }
}
