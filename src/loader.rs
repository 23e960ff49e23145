//! From a model to an executable on this machine, through the cache.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::compile::{packed, program};
use crate::ir::language::Limits;
use crate::ir::{Graph, Plan, Program, Target, Weights};
use crate::models::Model;
use crate::runtime::artifact::{self, BUILD, Contents};
use crate::runtime::{self, Machine};
use crate::{Artifact, Cache, Choice, Error, Executable, Options, Progress, Result, Source};

/// Compiles models for this machine and loads them. The default has no cache.
#[derive(Clone, Default)]
pub struct Loader {
    /// The devices to run on.
    pub device: Choice,
    /// Runs them as if they offered no more than this.
    pub target: Option<Target>,
    /// Added to each GPU's [`without`](crate::ir::Gpu::without), so these weights stay on the CPU.
    pub on_cpu: Vec<String>,
    /// The threads. Its `gpus` follow from `device`.
    pub runtime: runtime::Options,
    /// Keeps programs and packed weights between processes: see [`Cache::from_environment`].
    pub cache: Option<Cache>,
    /// Hears how far compiling has come.
    pub progress: Progress,
}

/// Hands a graph's weights to a function. They are opened only if the cache lacks them.
type Lender<'a> = &'a dyn Fn(&dyn Fn(&dyn Weights) -> Result<Artifact>) -> Result<Artifact>;

/// What is to be loaded.
struct Job<'a> {
    name: &'a str,
    graph: &'a Graph,
    options: &'a Options,
    /// The files that decide the weights. Without any, nothing is cached.
    files: &'a [PathBuf],
    weights: Lender<'a>,
    /// A program that suits this machine, with its GPUs, if there is one already.
    compiled: Option<(Program, Vec<usize>)>,
}

impl Loader {
    /// The target to compile for, and the physical device of each of its GPUs.
    pub fn resolve(&self) -> Result<(Target, Vec<usize>)> {
        let wants_gpu = self.target.as_ref().map(|target| !target.gpus.is_empty());
        let choice = match (&self.device, wants_gpu, tensorkiln_codegen::VULKAN) {
            (Choice::Auto, Some(false), _) | (Choice::Auto, None, false) => &Choice::Cpu,
            (choice, ..) => choice,
        };
        let machine = Machine::new(choice, self.runtime.device.as_ref());
        if let (Choice::Vulkan(_), Err(reason)) = (choice, &machine.gpus) {
            return Err(Error::Request(format!("cannot run on Vulkan: {reason}")));
        }
        let host = machine.target();
        let mut target = self.target.clone().unwrap_or(host.clone());
        if *choice == Choice::Cpu {
            target.gpus.clear();
        }
        for (gpu, real) in target.gpus.iter_mut().zip(&host.gpus) {
            gpu.memory = gpu.memory.min(real.memory);
            gpu.without.extend_from_slice(&self.on_cpu);
            gpu.max_buffer = gpu.max_buffer.min(real.max_buffer);
        }
        let gpus = machine.assign(&target, choice);
        let refuse = |reason| Error::Request(format!("cannot run under this target: {reason}"));
        Ok((target, gpus.map_err(refuse)?))
    }

    /// Loads any source. A language model is built for `limits`, unless a `.kiln` file has fixed
    /// them. Such a file runs as it is if it can, and is compiled again if not.
    pub fn load(&self, source: &Source, limits: &Limits, options: &Options) -> Result<Executable> {
        self.or_on_cpu(|loader| loader.load_source(source, limits, options))
    }

    fn load_source(
        &self,
        source: &Source,
        limits: &Limits,
        options: &Options,
    ) -> Result<Executable> {
        let mut compiled = None;
        if let Some(artifact) = source
            .artifact()
            .filter(|_| self.target.is_none() && self.on_cpu.is_empty())
        {
            match artifact.select(&self.device, &self.runtime) {
                Ok(found) => match found.packed {
                    Some(weights) => return self.start(found.program, weights, found.gpus),
                    None => compiled = Some((found.program, found.gpus)),
                },
                Err(artifact::Error::OtherBuild(build)) => {
                    tracing::info!("{} is from tensorkiln {build}: recompiling", source.name());
                }
                Err(artifact::Error::Unsupported(reason)) => {
                    self.resolve()?;
                    tracing::warn!("recompiling {}, since {reason}", source.name());
                }
                Err(error) => return Err(Error::file(source.name(), error)),
            }
        }
        let graph = source.graph(limits)?;
        let mut options = options.clone();
        let wanted = if source.artifact().is_some() {
            &[][..]
        } else {
            &options.buckets
        };
        options.buckets = source.buckets(&graph, limits, wanted);
        self.run(&Job {
            name: source.name(),
            graph: &graph,
            options: &options,
            files: if source.is_all_in_files() {
                source.files()
            } else {
                &[]
            },
            weights: &|then| source.with_weights(then),
            compiled,
        })
    }

    /// Loads a graph of your own over the weights of `model`.
    pub fn load_graph(
        &self,
        graph: &Graph,
        model: &Model,
        options: &Options,
    ) -> Result<Executable> {
        let name = model.files().first().and_then(|file| file.to_str());
        let job = Job {
            name: name.unwrap_or_default(),
            graph,
            options,
            files: model.files(),
            weights: &|then| then(model.weights()),
            compiled: None,
        };
        self.or_on_cpu(|loader| loader.run(&job))
    }

    /// Tries again on the CPU if a GPU that nobody asked for fails.
    fn or_on_cpu(&self, load: impl Fn(&Loader) -> Result<Executable>) -> Result<Executable> {
        let free = self.device == Choice::Auto && self.target.is_none();
        let had_gpu = || {
            Machine::new(&self.device, self.runtime.device.as_ref())
                .gpus
                .is_ok()
        };
        match load(self) {
            Err(Error::Runtime(error))
                if free && !matches!(error, runtime::Error::Argument(_)) && had_gpu() =>
            {
                tracing::warn!("running on the CPU, since the GPU failed: {error}");
                let device = Choice::Cpu;
                load(&Loader {
                    device,
                    ..self.clone()
                })
            }
            loaded => loaded,
        }
    }

    fn run(&self, job: &Job<'_>) -> Result<Executable> {
        let mut cache = self.cache.as_ref().filter(|_| !job.files.is_empty());
        let (program, gpus) = match job.compiled.clone() {
            Some(compiled) => compiled,
            None => {
                let (target, gpus) = self.resolve()?;
                (self.program(job, &target, &mut cache)?, gpus)
            }
        };
        let weights = self.weights(job, &program, cache)?;
        self.start(program, weights, gpus)
    }

    /// A program depends on the graph and not on its weights. If `cache` takes no file, it is
    /// given up.
    fn program(
        &self,
        job: &Job<'_>,
        target: &Target,
        cache: &mut Option<&Cache>,
    ) -> Result<Program> {
        let Job { graph, options, .. } = job;
        let facts = format!("{:?}", (&graph.symbols, &graph.outputs, target, options));
        let name = entry_name(job.name, "program", (facts, &graph.nodes, graph.rounds));
        let cached = cache.and_then(|cache| cache.get(&name)?.programs().ok()?.pop());
        if let Some((program, _)) = cached {
            return Ok(program);
        }
        let program = program(graph, target, options, &self.progress)?;
        let contents = Contents::new(graph, &options.buckets, std::slice::from_ref(&program));
        if let Some(folder) = *cache {
            *cache = folder
                .put(&name, contents, &Progress::default())?
                .and(*cache);
        }
        Ok(program)
    }

    /// Packed weights depend on the plan's constants alone, so other contexts and buckets share them.
    fn weights(
        &self,
        job: &Job<'_>,
        program: &Program,
        cache: Option<&Cache>,
    ) -> Result<runtime::Weights> {
        let mut target = program.plan.target.clone();
        target.gpus.iter_mut().for_each(|gpu| gpu.memory = 0);
        let files: Vec<_> = job.files.iter().map(|file| identity(file)).collect();
        let facts = (format!("{target:?}"), files, &program.plan.constants);
        let name = entry_name(job.name, "weights", facts);
        let make = |contents: Contents<'_>| {
            let stored = cache.map(|cache| cache.put(&name, contents, &self.progress));
            match stored.transpose()?.flatten() {
                Some(artifact) => Ok(artifact),
                None => Ok(contents.build(&self.progress.packing())?),
            }
        };
        let programs = std::slice::from_ref(program);
        let contents = Contents::new(job.graph, &job.options.buckets, programs);
        let artifact = match cache.and_then(|cache| cache.get(&name)) {
            Some(artifact) => artifact,
            None => (job.weights)(&|weights| packed(contents, weights, make))?,
        };
        Ok(artifact.packed(0).ok_or(artifact::Error::Weightless)?)
    }

    /// Loads a plan of `graph` past the cache.
    pub(crate) fn load_plan(
        &self,
        graph: &Graph,
        weights: &dyn Weights,
        plan: Plan,
        gpus: Vec<usize>,
    ) -> Result<Executable> {
        let buckets = Vec::from_iter(plan.schedules.iter().map(|one| one.bucket.clone()));
        let code = tensorkiln_codegen::generate(&plan, &self.progress.compiling(&plan))?;
        let programs = [Program { plan, code }];
        let contents = Contents::new(graph, &buckets, &programs);
        let artifact = packed(contents, weights, |all| all.build(&self.progress.packing()))?;
        let [program] = programs;
        self.start(
            program,
            artifact.packed(0).ok_or(artifact::Error::Weightless)?,
            gpus,
        )
    }

    fn start(
        &self,
        program: Program,
        weights: runtime::Weights,
        gpus: Vec<usize>,
    ) -> Result<Executable> {
        if let Some(note) = program.plan.notes.first() {
            tracing::warn!("{note}");
        }
        let mut options = self.runtime.clone();
        options.gpus = gpus;
        Ok(Executable::load(program, weights, &options)?)
    }
}

/// What changes when a file does, without reading it.
fn identity(file: &Path) -> impl Hash + use<> {
    let metadata = file.metadata().ok();
    // Unlike the time of modification, this cannot be set back by a copy or an archive.
    #[cfg(unix)]
    let changed = {
        use std::os::unix::fs::MetadataExt;
        metadata.as_ref().map(|m| (m.ctime(), m.ctime_nsec()))
    };
    #[cfg(not(unix))]
    let changed = metadata.as_ref().and_then(|m| m.modified().ok());
    (file.canonicalize().ok(), changed, metadata.map(|m| m.len()))
}

/// A cache entry's name: the model's, for people, and a hash of `facts` and of this compiler.
fn entry_name(model: &str, role: &str, facts: impl Hash) -> String {
    struct Blake3(blake3::Hasher);
    impl Hasher for Blake3 {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }
        fn finish(&self) -> u64 {
            0
        }
    }
    let mut hasher = Blake3(blake3::Hasher::new());
    (BUILD, env!("FINGERPRINT"), facts).hash(&mut hasher);
    let file = Path::new(model)
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let file: String = file.chars().take(48).collect();
    format!("{file}.{role}.{:.32}", hasher.0.finalize().to_hex())
}
