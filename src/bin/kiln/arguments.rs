//! The arguments that several commands share.

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use tensorkiln::ir::language::Limits;
use tensorkiln::ir::{Bucket, CacheTypes, Graph};
use tensorkiln::{Cache, Choice, Executable, Loader, Options, Source};

use crate::terminal;

/// Parses a count from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

const LONGEST_CONTEXT: u64 = 1 << 24;

fn open(model: &str, weights: Option<&str>, kv_cache: Option<CacheTypes>) -> Result<Source> {
    let mut source = Source::open(model)?;
    if let Some(types) = kv_cache {
        source.set_kv_cache(types)?;
    }
    if let Some(donor) = weights {
        source.take_weights_from(Source::open(donor)?)?;
    }
    Ok(source)
}

// Where and how a model runs.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceArgs {
    /// Where to run: auto, cpu, vulkan, or vulkan:N as `kiln devices` lists them
    #[arg(long, default_value = "auto")]
    pub device: Choice,
    /// CPU threads [default: as many as the process may use]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    /// The most tokens in a sequence [default: the model's, up to 4096]
    #[arg(long, value_name = "N", value_parser = count(LONGEST_CONTEXT))]
    pub context: Option<usize>,
    /// The KV cache's type: f16, bf16, q8_0 or q4_0, or KEYS,VALUES for two [default: f16]
    #[arg(long, value_name = "TYPE")]
    pub kv_cache: Option<CacheTypes>,
    /// Use no more of the device than this target offers: a built-in name or a TOML file
    #[arg(long, value_name = "T")]
    pub target: Option<String>,
    /// Keep on the CPU the weights whose names match this regular expression, such as _exps
    #[arg(long, value_name = "PATTERN")]
    pub on_cpu: Vec<String>,
    /// The model that has the weights of a weightless .kiln file, or of a graph as text
    #[arg(long, value_name = "MODEL")]
    pub weights: Option<String>,
}

impl DeviceArgs {
    /// Opens MODEL.
    pub fn open(&self, model: &str) -> Result<Source> {
        open(model, self.weights.as_deref(), self.kv_cache)
    }

    /// The context to run `source` with.
    pub fn context(&self, source: &Source) -> Result<usize> {
        Ok(source.context_for(self.context)?)
    }

    /// A loader with the user's cache and progress bars.
    pub fn loader(&self) -> Result<Loader> {
        let mut loader = Loader {
            device: self.device.clone(),
            target: self.target.as_deref().map(tensorkiln::target).transpose()?,
            on_cpu: self.on_cpu.clone(),
            cache: Cache::from_environment()?,
            progress: terminal::progress(),
            ..Loader::default()
        };
        loader.runtime.threads = self.threads;
        Ok(loader)
    }

    /// Compiles and loads `source`. A `.kiln` file keeps its own limits.
    pub fn load(&self, source: &Source, limits: &Limits) -> Result<Executable> {
        self.load_with(source, limits, Vec::new())
    }

    /// The same with these buckets, in place of those that suit `limits`.
    pub fn load_with(
        &self,
        source: &Source,
        limits: &Limits,
        buckets: Vec<Bucket>,
    ) -> Result<Executable> {
        Ok(self.loader()?.load(source, limits, &options(buckets))?)
    }
}

fn options(buckets: Vec<Bucket>) -> Options {
    Options {
        buckets,
        ..Options::default()
    }
}

// What is compiled, for the commands that run nothing.
#[derive(clap::Args)]
pub struct GraphArgs {
    /// A GGUF file, a folder of safetensors, a Hugging Face name, a graph as text or a .kiln file
    model: String,
    /// The most tokens in a sequence [default: the model's, up to 4096]
    #[arg(long, value_name = "N", value_parser = count(LONGEST_CONTEXT))]
    pub context: Option<usize>,
    /// The KV cache's type: f16, bf16, q8_0 or q4_0, or KEYS,VALUES for two [default: f16]
    #[arg(long, value_name = "TYPE")]
    pub kv_cache: Option<CacheTypes>,
    /// The most sequences that a language model serves at once [default: 1]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub sequences: Option<usize>,
    /// A bound for each symbol, such as 8,1,1. Repeat it, smallest first, for several buckets
    #[arg(long = "bucket", value_name = "N,..", value_parser = bucket)]
    pub buckets: Vec<Bucket>,
    /// Give each op a kernel of its own
    #[arg(long)]
    pub no_fuse: bool,
}

fn bucket(list: &str) -> Result<Bucket, std::num::ParseIntError> {
    list.split(',')
        .map(str::parse)
        .collect::<Result<_, _>>()
        .map(Bucket)
}

impl GraphArgs {
    /// Opens MODEL, and gives the limits to build it for.
    pub fn open(&self, weights: Option<&str>) -> Result<(Source, Limits)> {
        let source = open(&self.model, weights, self.kv_cache)?;
        let context = source.context_for(self.context)?;
        let limits = Limits::new(context, self.sequences.unwrap_or(1));
        if let Some(fixed) = source.limits() {
            let same = self.sequences.is_none_or(|count| count == fixed.sequences);
            anyhow::ensure!(
                same && context == fixed.context,
                "{}: its context and sequences are fixed; compile the original model for others",
                self.model
            );
        }
        Ok((source, limits))
    }

    /// How to lower `graph`, which is that of `source`.
    pub fn options(&self, source: &Source, graph: &Graph, limits: &Limits) -> Options {
        Options {
            fuse: !self.no_fuse,
            ..options(source.buckets(graph, limits, &self.buckets))
        }
    }
}
