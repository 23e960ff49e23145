//! The compiler's stages, joined: a graph to a plan, a program, an artifact or a file.

use std::path::Path;
use std::sync::Arc;

use tensorkiln_codegen as codegen;

use crate::ir::language::Limits;
use crate::ir::{Constant, Graph, Op, Plan, Program, Target, Weights};
use crate::models::PendingFile;
use crate::runtime::artifact::{self, Contents, Origin};
use crate::{Artifact, Error, Options, Result, Source};

/// A part of compiling that may take long enough to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Generating code, counted in kernels.
    Compiling,
    /// Packing and writing weights, counted in bytes.
    Packing,
}

/// Hears how far a task has come. The default tells nobody.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(Task, usize, usize) + Send + Sync>);

impl Progress {
    /// `listener` gets the task, how much of it is done, and how much there is.
    pub fn new(listener: impl Fn(Task, usize, usize) + Send + Sync + 'static) -> Self {
        Progress(Arc::new(listener))
    }

    pub(crate) fn compiling(&self, plan: &Plan) -> impl Fn(usize) {
        |done| self.0(Task::Compiling, done, plan.kernels.len())
    }

    pub(crate) fn packing(&self) -> impl Fn(usize, usize) {
        |done, total| self.0(Task::Packing, done, total)
    }
}

impl Default for Progress {
    fn default() -> Self {
        Progress::new(|_, _, _| {})
    }
}

/// Plans `graph` for `target`. It needs neither the weights nor the devices.
pub fn lower(graph: &Graph, target: &Target, options: &Options) -> Result<Plan> {
    let backends = codegen::backends(target);
    Ok(tensorkiln_passes::lower(graph, target, &backends, options)?)
}

pub(crate) fn program(
    graph: &Graph,
    target: &Target,
    options: &Options,
    progress: &Progress,
) -> Result<Program> {
    let plan = lower(graph, target, options)?;
    let code = codegen::generate(&plan, &progress.compiling(&plan))?;
    Ok(Program { plan, code })
}

/// Runs `then` on `contents` with the programs' weights packed from `weights`.
pub(crate) fn packed<R>(
    contents: Contents<'_>,
    weights: &dyn Weights,
    then: impl FnOnce(Contents<'_>) -> R,
) -> R {
    let pack = |plan: &Plan, constant: &Constant, bytes: &mut [u8]| {
        codegen::fill(constant, &plan.target, weights, bytes)
    };
    then(Contents {
        pack: Some(&pack),
        ..contents
    })
}

/// Compiles `graph` in memory, ready for [`Artifact::load`]. [`Compiler`] writes files.
pub fn compile(
    graph: &Graph,
    weights: &dyn Weights,
    target: &Target,
    options: &Options,
) -> Result<Artifact> {
    let programs = [program(graph, target, options, &Progress::default())?];
    let contents = Contents::new(graph, &options.buckets, &programs);
    Ok(packed(contents, weights, |all| all.build(&|_, _| {}))?)
}

/// Which weights a `.kiln` file holds. With less than all, it names the original model, by hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Stored {
    /// The originals, which any release can compile again, and a packed copy for each target
    #[default]
    All,
    /// Only the packed copies, which this release runs without the original model
    Packed,
    /// None: they are packed from the original model when the file is loaded
    None,
}

impl std::str::FromStr for Stored {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(name, false)
            .map_err(|_| format!("`{name}` is not all, packed or none"))
    }
}

/// Compiles ahead of time, for machines other than this one too. It suits a `build.rs`.
///
/// ```no_run
/// # let (graph, weights) = (Default::default(), std::collections::HashMap::new());
/// let targets = vec![tensorkiln::target("h100")?, tensorkiln::target("avx2")?];
/// tensorkiln::Compiler::new(targets).save(&graph, &weights, "model.kiln")?;
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone)]
pub struct Compiler {
    /// The file gets a program for each.
    pub targets: Vec<Target>,
    /// How the graph is lowered.
    pub options: Options,
    /// Which weights the file holds.
    pub stored: Stored,
    /// Hears how far it has come.
    pub progress: Progress,
}

impl Compiler {
    /// A compiler for `targets` that stores all weights.
    pub fn new(targets: Vec<Target>) -> Self {
        Compiler {
            targets,
            options: Options::default(),
            stored: Stored::default(),
            progress: Progress::default(),
        }
    }

    /// Writes a `.kiln` file. It appears whole or not at all, and equal input gives equal bytes.
    pub fn save(&self, graph: &Graph, weights: &dyn Weights, path: impl AsRef<Path>) -> Result<()> {
        let contents = Contents::new(graph, &self.options.buckets, &[]);
        self.write(contents, weights, "", path.as_ref())
    }

    /// The same for a model, with its tokenizer. A language model is built for `limits`.
    pub fn save_model(
        &self,
        source: &Source,
        limits: &Limits,
        path: impl AsRef<Path>,
    ) -> Result<()> {
        let path = path.as_ref();
        let same = |file: &_| Path::canonicalize(file).ok() == path.canonicalize().ok();
        let renews = source.artifact().is_some() && self.stored == Stored::All;
        if source.files().iter().any(|file| same(file)) && !renews {
            return Err(Error::file(path, "this would replace the model itself"));
        }
        let (graph, text) = (source.graph(limits)?, source.text()?);
        let buckets = source.buckets(&graph, limits, &self.options.buckets);
        let contents = Contents {
            limits: source.context().and(source.limits().or(Some(*limits))),
            text: text.as_ref(),
            ..Contents::new(&graph, &buckets, &[])
        };
        source.with_weights(|weights| self.write(contents, weights, source.origin(), path))
    }

    fn write(
        &self,
        contents: Contents<'_>,
        weights: &dyn Weights,
        name: &str,
        path: &Path,
    ) -> Result<()> {
        if self.targets.is_empty() {
            return Err(Error::Request("there is no target to compile for".into()));
        }
        // The text is what later releases read, and a builder takes names that it cannot spell.
        contents.graph.to_string().parse::<Graph>()?;
        let file = PendingFile::new(path).map_err(|error| Error::file(path, error))?;
        let mut options = self.options.clone();
        options.buckets = contents.buckets.to_vec();
        let compile = |target| program(contents.graph, target, &options, &self.progress);
        let programs: Vec<Program> = self.targets.iter().map(compile).collect::<Result<_>>()?;
        let all = self.stored == Stored::All;
        let origin = (!all).then(|| hash(contents.graph, weights)).transpose()?;
        let origin = origin.map(|blake3| Origin {
            name: name.into(),
            blake3,
        });
        let contents = Contents {
            programs: &programs,
            weights: all.then_some(weights),
            origin: origin.as_ref(),
            ..contents
        };
        let save = |contents: Contents<'_>| {
            contents.write(file.file(), &self.progress.packing())?;
            file.file().sync_all()?;
            Ok(file.finish(path)?)
        };
        let saved = match self.stored {
            Stored::None => save(contents),
            _ => packed(contents, weights, save),
        };
        saved.map_err(|error| match error {
            artifact::Error::Io(error) => Error::file(path, error),
            other => other.into(),
        })
    }
}

/// The hash of a graph's weights, as [`Origin`] holds it.
pub(crate) fn hash(graph: &Graph, weights: &dyn Weights) -> Result<String, artifact::Error> {
    let mut hasher = blake3::Hasher::new();
    for node in &graph.nodes {
        if let Op::Weight { name } = &node.op {
            hasher.update(weights.typed(name, &node.ty)?);
            weights.release(name);
        }
    }
    Ok(hasher.finalize().to_string())
}
