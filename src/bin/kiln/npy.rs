//! Arrays in numpy's files.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use npyz::{Endianness, NpyHeader, TypeChar, WriterBuilder};
use tensorkiln::Source;
use tensorkiln::ir::{DType, Graph, Op};
use tensorkiln::models::PendingFile;

/// `NAME=FILE` on the command line.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub path: PathBuf,
}

impl FromStr for Named {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, path) = text.split_once('=').ok_or("expected NAME=FILE.npy")?;
        let (name, path) = (name.into(), path.into());
        Ok(Named { name, path })
    }
}

/// An array of any numeric type, byte order and axis order.
pub struct Array {
    pub shape: Vec<usize>,
    kind: TypeChar,
    /// The size of an element.
    width: usize,
    /// Little-endian and row-major.
    bytes: Vec<u8>,
}

impl Array {
    pub fn read(path: &Path) -> Result<Array> {
        Array::parse(path).with_context(|| path.display().to_string())
    }

    fn parse(path: &Path) -> Result<Array> {
        let mut file = BufReader::new(File::open(path)?);
        let header = NpyHeader::from_reader(&mut file).context("this is not a .npy file")?;
        let npyz::DType::Plain(ty) = header.dtype() else {
            bail!("its elements are records, not numbers");
        };
        let (kind, width) = (ty.type_char(), ty.size_field() as usize);
        match (kind, width) {
            (TypeChar::Float, 2 | 4 | 8)
            | (TypeChar::Bool | TypeChar::Int | TypeChar::Uint, 1 | 2 | 4 | 8) => {}
            _ => bail!("its elements are `{ty}`, not real numbers"),
        }
        let shape = Vec::from_iter(header.shape().iter().map(|&length| length as usize));
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let (found, expected) = (
            bytes.len(),
            shape.iter().fold(width, |n, &l| n.saturating_mul(l)),
        );
        ensure!(
            found == expected,
            "it has {found} bytes of data, and its shape needs {expected}"
        );
        if ty.endianness() == Endianness::Big {
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        if header.order() == npyz::Order::Fortran {
            bytes = match width {
                1 => row_major::<1>(&bytes, &shape),
                2 => row_major::<2>(&bytes, &shape),
                4 => row_major::<4>(&bytes, &shape),
                _ => row_major::<8>(&bytes, &shape),
            };
        }
        Ok(Array {
            shape,
            kind,
            width,
            bytes,
        })
    }

    fn values(&self) -> impl Iterator<Item = f64> {
        self.bytes.chunks_exact(self.width).map(|element| {
            let bits = element
                .iter()
                .rev()
                .fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let unused = 64 - 8 * self.width;
            match (self.kind, self.width) {
                (TypeChar::Float, 2) => f16::from_bits(bits as u16).into(),
                (TypeChar::Float, 4) => f32::from_bits(bits as u32).into(),
                (TypeChar::Float, _) => f64::from_bits(bits),
                (TypeChar::Int, _) => ((bits << unused) as i64 >> unused) as f64,
                _ => bits as f64,
            }
        })
    }

    /// Its elements as `dtype`. Floats are rounded; an integer must fit exactly. A quantized type
    /// takes the bytes of its blocks.
    pub fn encode(self, dtype: DType) -> Result<Vec<u8>> {
        if let (DType::F32, TypeChar::Float, 4)
        | (DType::F16, TypeChar::Float, 2)
        | (DType::I32, TypeChar::Int, 4)
        | (DType::Quantized(_), _, 1) = (dtype, self.kind, self.width)
        {
            return Ok(self.bytes);
        }
        let values = self.values();
        Ok(match dtype {
            DType::F32 => values.flat_map(|v| (v as f32).to_le_bytes()).collect(),
            DType::F16 => values
                .flat_map(|v| f16::from_f64(v).to_le_bytes())
                .collect(),
            DType::BF16 => values
                .flat_map(|v| bf16::from_f64(v).to_le_bytes())
                .collect(),
            DType::I32 => match self.values().find(|&v| f64::from(v as i32) != v) {
                Some(value) => bail!("{value} is not a 32-bit integer"),
                None => values.flat_map(|v| (v as i32).to_le_bytes()).collect(),
            },
            DType::Quantized(_) => bail!("{dtype} is given as the uint8 bytes of its blocks"),
        })
    }
}

/// The elements of an array in Fortran's order, in C's.
fn row_major<const WIDTH: usize>(bytes: &[u8], shape: &[usize]) -> Vec<u8> {
    let Some((&length, outer)) = shape.split_last().filter(|_| !bytes.is_empty()) else {
        return bytes.to_vec();
    };
    let elements = bytes.as_chunks::<WIDTH>().0;
    let (rows, mut moved) = (elements.len() / length, Vec::with_capacity(elements.len()));
    for row in 0..rows {
        let step = |(rest, at), &length| (rest / length, at * length + rest % length);
        let (_, first): (usize, usize) = outer.iter().rev().fold((row, 0), step);
        moved.extend(elements[first..].iter().step_by(rows).copied());
    }
    moved.into_flattened()
}

/// Gives `source`, whose graph is `graph`, the weights in `files`.
pub fn set_weights(source: &mut Source, graph: &Graph, files: &[Named]) -> Result<()> {
    let mut weights = HashMap::new();
    for Named { name, path } in files {
        let weight = Op::Weight { name: name.clone() };
        let node = graph.nodes.iter().find(|node| node.op == weight);
        let ty = &node
            .with_context(|| format!("the graph has no weight `{name}`"))?
            .ty;
        let array = Array::read(path)?;
        let (spelled, shape) = (ty.spelled(&[]), &array.shape);
        let fits = ty.dtype.block() > 1 || *shape == ty.bounds();
        ensure!(
            fits,
            "the weight `{name}` is {spelled}, but {} is {shape:?}",
            path.display()
        );
        let bytes = array
            .encode(ty.dtype)
            .with_context(|| path.display().to_string())?;
        weights.insert(name.clone(), bytes);
    }
    if !weights.is_empty() {
        source.set_weights(weights)?;
    }
    Ok(())
}

/// An array on its way to a file, which appears once it is whole.
pub struct Writer {
    path: PathBuf,
    dtype: DType,
    file: PendingFile,
}

impl Writer {
    /// Starts `NAME.npy` in `folder`. numpy has no `bf16`, so that is widened to `f32`.
    pub fn new(folder: &Path, name: &str, dtype: DType, shape: &[usize]) -> Result<Writer> {
        // A name is the graph's to choose, and must not lead out of the folder.
        let name = name
            .replace('%', "%25")
            .replace('/', "%2F")
            .replace('\\', "%5C");
        let path = folder.join(format!("{name}.npy"));
        let file = std::fs::create_dir_all(folder).and_then(|()| PendingFile::new(&path));
        let file = file.with_context(|| folder.display().to_string())?;
        let spelled = match dtype {
            DType::I32 => "<i4",
            DType::F16 => "<f2",
            _ => "<f4",
        };
        npyz::WriteOptions::new_header_only()
            .dtype(npyz::DType::Plain(spelled.parse()?))
            .shape(&Vec::from_iter(shape.iter().map(|&length| length as u64)))
            .writer(file.file())
            .write_header_only()?;
        Ok(Writer { path, dtype, file })
    }

    /// Adds elements.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let widened = |&[low, high]: &[u8; 2]| [0, 0, low, high];
        let bytes = match self.dtype {
            DType::BF16 => &Vec::from_iter(bytes.as_chunks().0.iter().flat_map(widened)),
            _ => bytes,
        };
        let written = self.file.file().write_all(bytes);
        written.with_context(|| self.path.display().to_string())
    }

    pub fn finish(self) -> Result<()> {
        let named = self.file.finish(&self.path);
        named.with_context(|| self.path.display().to_string())
    }
}
