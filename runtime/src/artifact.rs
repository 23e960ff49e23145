//! The `.kiln` file, which `docs/kiln-file.md` specifies.
//!
//! Its stable part (the graph as text, its weights, the tokenizer) opens in every later release.
//! Its compiled part (programs and packed weights) is for one [`BUILD`] of the runtime alone.

mod write;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tensorkiln_ir::language::{Limits, TextConfig};
use tensorkiln_ir::{Bucket, Graph, Program, WeightError};

use crate::machine::{Choice, Machine};
use crate::{Executable, Options, Weights};
pub use write::{Contents, Pack};

/// The first bytes of every file. A transfer in text mode changes them.
pub const MAGIC: [u8; 8] = *b"\x89KILN\r\n\x1a";
/// The newest version of the format that this release reads, and the one that it writes.
pub const VERSION: u32 = 1;
/// Names the sources of this runtime. It runs only programs that were compiled beside them.
pub const BUILD: &str = env!("FINGERPRINT");

/// The magic, the version, the index's length as a `u32`, and the file's length as a `u64`.
const HEADER: usize = 24;
/// Sections are counted from the first multiple of this after the index.
const PAGE: usize = 4096;
/// The file ends with the CRC-32 of all that comes before.
const TRAILER: usize = 4;

/// Why a `.kiln` file cannot be written, opened or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("this is not a .kiln file")]
    Foreign,
    #[error("the file is truncated: it has {found} of its {expected} bytes")]
    Truncated { found: usize, expected: usize },
    #[error("the file is corrupted: {0}")]
    Corrupted(String),
    #[error("the file has format version {0}, and needs a newer tensorkiln than this one")]
    Newer(u32),
    #[error("its code is for tensorkiln {0}, and this is {BUILD}; `kiln compile` renews it")]
    OtherBuild(String),
    #[error("it holds no program for this machine: {0}")]
    Unsupported(String),
    #[error("it holds no weights; `kiln compile` adds them from the original model")]
    Weightless,
    #[error(transparent)]
    Weight(#[from] WeightError),
    #[error(transparent)]
    Runtime(#[from] crate::Error),
}

fn corrupted(reason: impl ToString) -> Error {
    Error::Corrupted(reason.to_string())
}

/// Where the weights came from, in a file that does not hold them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The model's path or name, as it was given.
    pub name: String,
    /// The hash of the graph's weights, one after the other in the graph's order.
    pub blake3: String,
}

type Section = Range<usize>;

/// The table of contents. Fields may be added, with defaults; none may change.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Index {
    graph: Section,
    buckets: Vec<Vec<usize>>,
    limits: Option<Limits>,
    text: Option<Section>,
    weights: BTreeMap<String, Section>,
    origin: Option<Origin>,
    build: String,
    programs: Vec<Compiled>,
}

impl Index {
    fn sections(&self) -> impl Iterator<Item = &Section> {
        (self.programs.iter())
            .flat_map(|compiled| compiled.packed.iter().chain([&compiled.program]))
            .chain(self.weights.values())
            .chain(&self.text)
            .chain([&self.graph])
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Compiled {
    program: Section,
    packed: Option<Section>,
}

/// A compiled graph: a mapped `.kiln` file, or the same bytes in memory.
///
/// It holds native code, so trust it as you would trust a program.
#[derive(Clone, Debug)]
pub struct Artifact {
    map: Arc<Mmap>,
    index: Arc<Index>,
    /// Where sections are counted from.
    start: usize,
    in_file: bool,
}

/// The program of an [`Artifact`] that suits this machine best.
pub struct Selection {
    /// The program.
    pub program: Program,
    /// Its packed weights, if the file holds them.
    pub packed: Option<Weights>,
    /// The physical device for each GPU of its target.
    pub gpus: Vec<usize>,
}

impl Artifact {
    /// Maps a file and checks all of it against its checksum.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = File::open(path)?;
        if !file.metadata()?.is_file() {
            return Err(Error::Foreign);
        }
        // SAFETY: as with any mapped file, nobody may rewrite it in place while it is open.
        // tensorkiln itself only ever replaces files by renaming.
        let mut artifact = Self::parse(unsafe { Mmap::map(&file) }?)?;
        artifact.in_file = true;
        // For the parts that are not in the system's cache yet.
        crate::system::prefer_huge_pages(&artifact.map);
        // What a run will read stays mapped. The rest would count as a second copy of the weights.
        let kept = match &artifact.index.programs[..] {
            [only] => only.packed.clone().unwrap_or_default(),
            _ => 0..0,
        };
        artifact.verify(|chunk| {
            if chunk.end <= artifact.start + kept.start || chunk.start >= artifact.start + kept.end
            {
                artifact.forget(chunk);
            }
        })?;
        Ok(artifact)
    }

    /// Copies a file's bytes, such as those of `include_bytes!`, and checks them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let mut map = MmapMut::map_anon(bytes.len())?;
        map.copy_from_slice(bytes);
        let artifact = Self::parse(map.make_read_only()?)?;
        artifact.verify(|_| {})?;
        Ok(artifact)
    }

    fn parse(map: Mmap) -> Result<Self, Error> {
        if !map.starts_with(&MAGIC[..map.len().clamp(1, MAGIC.len())]) {
            return Err(Error::Foreign);
        }
        let found = map.len();
        let truncated = |expected| Error::Truncated { found, expected };
        let header = map.get(..HEADER).ok_or(truncated(HEADER))?;
        let number = |at: Range<usize>| {
            let digits = header[at].iter().rev();
            digits.fold(0, |number, &byte| number << 8 | usize::from(byte))
        };
        let (version, index_end, length) = (number(8..12), HEADER + number(12..16), number(16..24));
        if version > VERSION as usize {
            return Err(Error::Newer(version as u32));
        } else if found < length {
            return Err(truncated(length));
        } else if found > length {
            return Err(corrupted(format!("it has {found} bytes, not {length}")));
        }
        let index: Index = serde_json::from_slice(map.get(HEADER..index_end).unwrap_or_default())
            .map_err(|_| corrupted("its index cannot be read"))?;
        let start = index_end.next_multiple_of(PAGE);
        let data = map.get(start..length - TRAILER);
        let inside = |section: &Section| data.is_some_and(|d| d.get(section.clone()).is_some());
        if !index.sections().all(inside) {
            return Err(corrupted("a section lies outside it"));
        }
        let (map, index) = (Arc::new(map), Arc::new(index));
        Ok(Artifact {
            map,
            index,
            start,
            in_file: false,
        })
    }

    fn verify(&self, done: impl Fn(Range<usize>) + Sync) -> Result<(), Error> {
        let (bytes, stored) = self.map.split_at(self.map.len() - TRAILER);
        if checksum(bytes, done).to_le_bytes() != stored {
            return Err(corrupted("its checksum does not match"));
        }
        Ok(())
    }

    fn mapped(&self, bytes: Range<usize>) -> Weights {
        match self.in_file {
            true => Weights::in_file(self.map.clone(), bytes),
            false => Weights::in_memory(self.map.clone(), bytes),
        }
    }

    /// Lets the system take back a file's pages, which have been read.
    fn forget(&self, bytes: Range<usize>) {
        self.mapped(0..self.map.len()).release(bytes);
    }

    fn section(&self, section: &Section) -> &[u8] {
        &self.map[self.start..][section.clone()]
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// The graph that it was compiled from.
    pub fn graph(&self) -> Result<Graph, Error> {
        let text = str::from_utf8(self.section(&self.index.graph)).map_err(corrupted)?;
        text.parse().map_err(corrupted)
    }

    /// The buckets that it was compiled for.
    pub fn buckets(&self) -> Vec<Bucket> {
        self.index.buckets.iter().cloned().map(Bucket).collect()
    }

    /// The sizes that a language model's graph was built for.
    pub fn limits(&self) -> Option<Limits> {
        self.index.limits
    }

    /// A language model's tokenizer and chat template.
    pub fn text(&self) -> Result<Option<TextConfig>, Error> {
        let parse = |section| serde_json::from_slice(self.section(section)).map_err(corrupted);
        self.index.text.as_ref().map(parse).transpose()
    }

    /// The model that has the graph's weights, if this file does not.
    pub fn origin(&self) -> Option<&Origin> {
        self.index.origin.as_ref()
    }

    /// Its programs, one for each target, with their packed weights if it holds those.
    pub fn programs(&self) -> Result<Vec<(Program, Option<Weights>)>, Error> {
        if self.index.build != BUILD {
            return Err(Error::OtherBuild(self.index.build.clone()));
        }
        let decode = |(position, compiled): (usize, &Compiled)| {
            let program = postcard::from_bytes(self.section(&compiled.program));
            Ok((program.map_err(corrupted)?, self.packed(position)))
        };
        self.index.programs.iter().enumerate().map(decode).collect()
    }

    /// The packed weights of one of its programs.
    pub fn packed(&self, program: usize) -> Option<Weights> {
        let section = self.index.programs.get(program)?.packed.as_ref()?;
        Some(self.mapped(self.start + section.start..self.start + section.end))
    }

    /// The program that asks most of this machine among those that it can run: one for a GPU
    /// before one for the CPU alone, and newer instructions before older ones.
    pub fn select(&self, choice: &Choice, options: &Options) -> Result<Selection, Error> {
        let mut programs = self.programs()?;
        programs.sort_by_key(|(program, _)| Machine::preference(&program.plan.target));
        // Starting a Vulkan driver takes time, which a file for the CPU alone need not spend.
        let machine = match programs.first() {
            Some((best, _)) if !best.plan.target.gpus.is_empty() => {
                Machine::new(choice, options.device.as_ref())
            }
            _ => Machine::new(&Choice::Cpu, None),
        };
        let mut reasons = Vec::new();
        for (program, packed) in programs {
            match machine.assign_plan(&program.plan, choice) {
                Ok(gpus) => {
                    return Ok(Selection {
                        program,
                        packed,
                        gpus,
                    });
                }
                Err(reason) => reasons.push(reason),
            }
        }
        reasons.dedup();
        Err(Error::Unsupported(reasons.join("; ")))
    }

    /// Loads the best program for the devices in `options.gpus`, or for [`Choice::Auto`] if that
    /// names none.
    pub fn load(&self, options: &Options) -> Result<Executable, Error> {
        match options.gpus.clone() {
            gpus if gpus.is_empty() => self.load_on(&Choice::Auto, options),
            gpus => self.load_on(&Choice::Vulkan(gpus), options),
        }
    }

    /// Loads the best program for `choice`.
    pub fn load_on(&self, choice: &Choice, options: &Options) -> Result<Executable, Error> {
        let selection = self.select(choice, options)?;
        let mut options = options.clone();
        options.gpus = selection.gpus;
        let packed = selection.packed.ok_or(Error::Weightless)?;
        Ok(Executable::load(selection.program, packed, &options)?)
    }
}

/// The weights of the stable part, as the model's file held them.
impl tensorkiln_ir::Weights for Artifact {
    fn get(&self, name: &str) -> Option<&[u8]> {
        Some(self.section(self.index.weights.get(name)?))
    }

    fn release(&self, name: &str) {
        if let Some(section) = self.index.weights.get(name) {
            self.forget(self.start + section.start..self.start + section.end);
        }
    }
}

/// The CRC-32 of `bytes`. `done` hears of each part that has been read.
fn checksum(bytes: &[u8], done: impl Fn(Range<usize>) + Sync) -> u32 {
    const CHUNK: usize = 8 << 20;
    if bytes.len() <= CHUNK {
        return crc32fast::hash(bytes);
    }
    let sum = |(position, chunk): (usize, &[u8])| {
        let mut sum = crc32fast::Hasher::new();
        sum.update(chunk);
        done(position * CHUNK..position * CHUNK + chunk.len());
        sum
    };
    let join = |mut first: crc32fast::Hasher, second| {
        first.combine(&second);
        first
    };
    let sums = bytes.par_chunks(CHUNK).enumerate().map(sum);
    sums.reduce(crc32fast::Hasher::new, join).finalize()
}
