//! Writes a `.kiln` file in one pass, holding one tensor at a time.

use std::io::{self, Read, Write};

use tensorkiln_ir::language::{Limits, TextConfig};
use tensorkiln_ir::{Bucket, Constant, Graph, Op, Plan, Program, WeightError, Weights};

use super::{
    Artifact, BUILD, Compiled, Error, HEADER, Index, MAGIC, Origin, PAGE, Section, TRAILER,
    VERSION, checksum,
};
use crate::memory::anonymous;

/// Makes the bytes of one of a plan's constants, in a zeroed buffer of their size.
pub type Pack<'a> = &'a dyn Fn(&Plan, &Constant, &mut [u8]) -> Result<(), WeightError>;

/// What goes into a file. Equal contents give equal bytes.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    /// The source graph.
    pub graph: &'a Graph,
    /// The buckets that it was compiled for.
    pub buckets: &'a [Bucket],
    /// The sizes of a language model's graph.
    pub limits: Option<Limits>,
    /// A language model's tokenizer and chat template.
    pub text: Option<&'a TextConfig>,
    /// The graph's weights, to be stored as they are.
    pub weights: Option<&'a dyn Weights>,
    /// Where the weights are, if they are not stored.
    pub origin: Option<&'a Origin>,
    /// A program for each target.
    pub programs: &'a [Program],
    /// Packs the programs' weights, if they are to be stored.
    pub pack: Option<Pack<'a>>,
}

type Fill<'a> = Box<dyn Fn(&mut [u8]) -> Result<(), WeightError> + 'a>;

/// The parts of a file in order, each with what fills it. Zeros lie between them.
#[derive(Default)]
struct Layout<'a> {
    pieces: Vec<(Section, Fill<'a>)>,
    end: usize,
}

impl<'a> Layout<'a> {
    fn reserve(&mut self, length: usize, alignment: usize) -> Section {
        let start = self.end.next_multiple_of(alignment);
        self.end = start + length;
        start..self.end
    }

    fn add(&mut self, length: usize, fill: Fill<'a>) -> Section {
        let section = self.reserve(length, 64);
        self.pieces.push((section.clone(), fill));
        section
    }

    fn add_bytes(&mut self, bytes: Vec<u8>) -> Section {
        let length = bytes.len();
        let fill = move |piece: &mut [u8]| {
            piece.copy_from_slice(&bytes);
            Ok(())
        };
        self.add(length, Box::new(fill))
    }

    fn add_packed(&mut self, plan: &'a Plan, pack: Pack<'a>) -> Section {
        let section = self.reserve(plan.weights_bytes(), PAGE);
        for constant in &plan.constants {
            let start = section.start + constant.offset;
            let fill = Box::new(move |piece: &mut [u8]| pack(plan, constant, piece));
            self.pieces.push((start..start + constant.bytes, fill));
        }
        // Kernels may read a little past a buffer's end.
        self.end += Plan::ALIGNMENT;
        section
    }
}

impl<'a> Contents<'a> {
    /// A graph and its programs, with no weights of either kind.
    pub fn new(graph: &'a Graph, buckets: &'a [Bucket], programs: &'a [Program]) -> Self {
        Contents {
            graph,
            buckets,
            limits: None,
            text: None,
            weights: None,
            origin: None,
            programs,
            pack: None,
        }
    }

    /// Everything but the checksum.
    fn layout(&self) -> io::Result<Layout<'a>> {
        let mut data = Layout::default();
        let text = self.text.map(serde_json::to_vec).transpose()?;
        let mut index = Index {
            graph: data.add_bytes(self.graph.to_string().into_bytes()),
            buckets: self.buckets.iter().map(|bucket| bucket.0.clone()).collect(),
            limits: self.limits,
            text: text.map(|json| data.add_bytes(json)),
            origin: self.origin.cloned(),
            build: BUILD.into(),
            ..Index::default()
        };
        for node in &self.graph.nodes {
            if let (Op::Weight { name }, Some(weights)) = (&node.op, self.weights) {
                let copy = move |piece: &mut [u8]| {
                    piece.copy_from_slice(weights.typed(name, &node.ty)?);
                    weights.release(name);
                    Ok(())
                };
                let section = data.add(node.ty.bytes(), Box::new(copy));
                index.weights.insert(name.clone(), section);
            }
        }
        for program in self.programs {
            index.programs.push(Compiled {
                program: data.add_bytes(postcard::to_vec(program).map_err(io::Error::other)?),
                packed: self.pack.map(|pack| data.add_packed(&program.plan, pack)),
            });
        }

        let index = serde_json::to_vec(&index)?;
        let start = (HEADER + index.len()).next_multiple_of(PAGE);
        let end = start + data.end;
        let index_length = u32::try_from(index.len()).map_err(io::Error::other)?;
        let head = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &index_length.to_le_bytes(),
            &((end + TRAILER) as u64).to_le_bytes(),
            &index,
        ];
        let mut file = Layout::default();
        file.add_bytes(head.concat());
        let moved = |(at, fill): (Section, _)| (start + at.start..start + at.end, fill);
        file.pieces.extend(data.pieces.into_iter().map(moved));
        Ok(Layout { end, ..file })
    }

    /// The size of the file.
    pub fn bytes(&self) -> io::Result<usize> {
        Ok(self.layout()?.end + TRAILER)
    }

    /// Writes the file to `out`. `progress` hears of the bytes written and of their total.
    pub fn write(&self, out: impl Write, progress: &dyn Fn(usize, usize)) -> Result<(), Error> {
        let Layout { pieces, end } = self.layout()?;
        let largest = pieces.iter().map(|(section, _)| section.len()).max();
        let mut buffer = anonymous(largest.unwrap_or(0))?;
        let mut out = Summed(
            io::BufWriter::with_capacity(HUGE_PAGE, out),
            crc32fast::Hasher::new(),
        );
        let mut written = 0;
        let zeros = |count: usize| io::repeat(0).take(count as u64);
        for (section, fill) in pieces {
            io::copy(&mut zeros(section.start - written), &mut out)?;
            let piece = &mut buffer[..section.len()];
            piece.fill(0);
            fill(piece)?;
            out.write_all(piece)?;
            written = section.end;
            progress(written, end);
        }
        io::copy(&mut zeros(end - written), &mut out)?;
        progress(end, end);
        let Summed(mut out, sum) = out;
        out.write_all(&sum.finalize().to_le_bytes())?;
        Ok(out.flush()?)
    }

    /// Makes the same bytes in memory.
    pub fn build(&self, progress: &dyn Fn(usize, usize)) -> Result<Artifact, Error> {
        let Layout { pieces, end } = self.layout()?;
        let mut map = anonymous(end + TRAILER)?;
        for (section, fill) in pieces {
            fill(&mut map[section.clone()])?;
            progress(section.end, end);
        }
        progress(end, end);
        let (bytes, trailer) = map.split_at_mut(end);
        trailer.copy_from_slice(&checksum(bytes, |_| {}).to_le_bytes());
        Artifact::parse(map.make_read_only()?)
    }
}

const HUGE_PAGE: usize = 2 << 20;

/// A writer that keeps the checksum of what passes through it. It writes whole buffers, so that the
/// system can cache the file in huge pages, from which weights are read about a tenth faster.
struct Summed<W: Write>(io::BufWriter<W>, crc32fast::Hasher);

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = HUGE_PAGE - self.0.buffer().len() % HUGE_PAGE;
        let count = self.0.write(&bytes[..bytes.len().min(room)])?;
        self.1.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
