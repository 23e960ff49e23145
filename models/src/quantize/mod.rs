//! Writes a model as a GGUF file with smaller weights.
//!
//! `mix` picks each tensor's format, `fit` finds a block's codes and scales, `pack` lays them out.

mod fit;
mod mix;
mod pack;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use rayon::prelude::*;
use tensorkiln_ir::language::Limits;
use tensorkiln_ir::{DType, Type};

use crate::architectures::Body;
use crate::tensors::encode_floats;
use crate::{Error, Model, PendingFile, Result, Stored, gguf, vocabulary};
pub use mix::Mix;

/// The elements that a thread encodes at a time, which are whole blocks of any format.
const PIECE: usize = 1 << 14;
/// The pieces that are held in memory before they are written.
const PIECES: usize = 256;

impl Model {
    /// Writes the model to `path`, which is replaced only once the new file is whole. `progress`
    /// hears how many weights are done, and of how many.
    pub fn quantize(&self, mix: Mix, path: &Path, progress: impl Fn(usize, usize)) -> Result<()> {
        let same = |file: &Path| file.canonicalize().ok() == path.canonicalize().ok();
        if self.files().iter().any(|file| same(file)) {
            return Err(Error::file(path, "this is the model that is being read"));
        }
        let tensors = &self.gguf.tensors.0;
        let types = mix.types(self);
        let metadata = self.metadata_for(mix)?;
        let header = gguf::header(&metadata, &types)?;
        let alignment = gguf::alignment(&metadata)?;
        let total = tensors.values().map(|stored| stored.ty.count()).sum();

        let write = || -> io::Result<()> {
            let file = PendingFile::new(path)?;
            let mut out = BufWriter::new(file.file());
            let padding = |length: usize| vec![0; length.next_multiple_of(alignment) - length];
            out.write_all(&[&header[..], &padding(header.len())].concat())?;
            let mut done = 0;
            for (stored, (name, ty)) in tensors.values().zip(&types) {
                // A clone, so that what a derived tensor computes is dropped again.
                convert(name, &stored.clone(), ty, |bytes, count| {
                    done += count;
                    progress(done, total);
                    out.write_all(bytes)
                })?;
                out.write_all(&padding(ty.bytes()))?;
            }
            out.into_inner()?.sync_all()?;
            file.finish(path)
        };
        write().map_err(|error| Error::file(path, error))
    }

    fn metadata_for(&self, mix: Mix) -> Result<gguf::Metadata> {
        if !matches!(self.body()?, Body::Decoder(_) | Body::Encoder(_)) {
            return Err(self.cannot("be written as GGUF"));
        }
        // A model whose graph cannot be built would give a file that nothing can run.
        self.graph(&Limits::new(1, 1))?;
        let mut metadata = self.gguf.metadata.clone();
        metadata.remove("split.");
        metadata.remove("general.alignment");
        metadata.set("general.file_type", mix.file_type());
        metadata.set("general.quantization_version", 2u32);
        if self.config.is_some() {
            match self.text()? {
                Some(text) => vocabulary::to_gguf(&text, self.vocabulary(), &mut metadata)?,
                None => metadata.set("tokenizer.ggml.model", "none".to_owned()),
            }
        }
        Ok(metadata)
    }
}

/// Hands `emit` the tensor in the type `to`, a few pieces at a time, with their element counts.
fn convert(
    name: &str,
    stored: &Stored,
    to: &Type,
    mut emit: impl FnMut(&[u8], usize) -> io::Result<()>,
) -> io::Result<()> {
    let (from, to) = (stored.ty.dtype, to.dtype);
    let packer = match to {
        DType::Quantized(format) => Some(pack::Packer::new(format)),
        _ => None,
    };
    let encode = |bytes: &[u8]| {
        let mut values = vec![0.0; bytes.len() / from.bytes(from.block()) * from.block()];
        from.decode(bytes, &mut values);
        let encoded = match &packer {
            _ if from == to => bytes.to_vec(),
            Some(packer) => fit::encode(packer, &values),
            None => encode_floats(to, &values),
        };
        let finite = |values: &[f32]| values.iter().fold(true, |all, v| all & v.is_finite());
        let was_finite = finite(&values);
        to.decode(&encoded, &mut values);
        if !(was_finite && finite(&values)) {
            let reason = format!("`{name}` has values that {to} cannot hold: huge, or not numbers");
            return Err(io::Error::other(reason));
        }
        Ok((encoded, values.len()))
    };
    for pieces in stored.bytes().chunks(from.bytes(PIECES * PIECE)) {
        let pieces = pieces.par_chunks(from.bytes(PIECE)).map(encode);
        for (bytes, count) in pieces.collect::<io::Result<Vec<_>>>()? {
            emit(&bytes, count)?;
        }
    }
    stored.release();
    Ok(())
}
