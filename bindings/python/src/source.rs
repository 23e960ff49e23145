//! A graph or a model, with the sizes that it is compiled for.

use std::collections::HashMap;
use std::path::PathBuf;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use serde_json::json;
use tensorkiln::ir::language::Limits;
use tensorkiln::ir::{Bucket, Graph, Plan, Weights};
use tensorkiln::{Cache, Compiler, Counts, Executable, Options, Summary};

use crate::builder::Builder;
use crate::error;
use crate::program::Program;

/// Weights that stay in their numpy arrays.
struct Arrays(HashMap<String, (Py<PyArray1<u8>>, &'static [u8])>);

impl Weights for Arrays {
    fn get(&self, name: &str) -> Option<&[u8]> {
        Some(self.0.get(name)?.1)
    }
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Loader(pub tensorkiln::Loader);

#[pymethods]
impl Loader {
    #[new]
    fn new(device: &str, threads: Option<usize>, target: Option<&str>) -> PyResult<Self> {
        let mut loader = tensorkiln::Loader {
            device: device.parse().map_err(error)?,
            target: target.map(tensorkiln::target).transpose().map_err(error)?,
            cache: Cache::from_environment().map_err(error)?,
            ..Default::default()
        };
        loader.runtime.threads = threads;
        Ok(Loader(loader))
    }
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Source {
    pub source: tensorkiln::Source,
    pub limits: Limits,
    buckets: Vec<Bucket>,
}

impl Source {
    fn lowering(&self) -> tensorkiln::Result<(Graph, Options)> {
        let graph = self.source.graph(&self.limits)?;
        let options = Options {
            buckets: self.source.buckets(&graph, &self.limits, &self.buckets),
            ..Options::default()
        };
        Ok((graph, options))
    }

    fn plan(&self, target: &str) -> tensorkiln::Result<Plan> {
        let (graph, options) = self.lowering()?;
        tensorkiln::lower(&graph, &tensorkiln::target(target)?, &options)
    }

    pub fn executable(&self, loader: &Loader) -> tensorkiln::Result<Executable> {
        let options = Options {
            buckets: self.buckets.clone(),
            ..Options::default()
        };
        loader.0.load(&self.source, &self.limits, &options)
    }
}

#[pymethods]
impl Source {
    #[staticmethod]
    fn open(
        py: Python<'_>,
        name: &str,
        context: Option<usize>,
        sequences: usize,
        buckets: Vec<Vec<usize>>,
        kv_cache: Option<&str>,
    ) -> PyResult<Self> {
        if context == Some(0) || sequences == 0 {
            return Err(error("the context and the sequences must be at least 1"));
        }
        let mut source = py
            .detach(|| tensorkiln::Source::open(name))
            .map_err(error)?;
        if let Some(types) = kv_cache {
            let types = types.parse().map_err(error)?;
            source.set_kv_cache(types).map_err(error)?;
        }
        Ok(Source {
            limits: Limits::new(source.context_for(context).map_err(error)?, sequences),
            buckets: buckets.into_iter().map(Bucket).collect(),
            source,
        })
    }

    #[staticmethod]
    fn from_graph(
        builder: &Builder,
        weights: HashMap<String, Bound<'_, PyArray1<u8>>>,
        buckets: Vec<Vec<usize>>,
    ) -> PyResult<Self> {
        let mut arrays = HashMap::new();
        for (name, array) in weights {
            // SAFETY: the array is kept beside its bytes, which are lent no longer than both live.
            // As anywhere in numpy, other threads must not write it meanwhile.
            let bytes = unsafe { &*std::ptr::from_ref(array.as_slice()?) };
            arrays.insert(name, (array.unbind(), bytes));
        }
        Ok(Source {
            source: tensorkiln::Source::from_graph("graph", builder.graph()?, Arrays(arrays)),
            limits: Limits::new(1, 1),
            buckets: buckets.into_iter().map(Bucket).collect(),
        })
    }

    fn load(&self, py: Python<'_>, loader: &Loader) -> PyResult<Program> {
        Program::new(py, &py.detach(|| self.executable(loader)).map_err(error)?)
    }

    fn save(
        &self,
        py: Python<'_>,
        path: PathBuf,
        targets: Vec<String>,
        store: &str,
    ) -> PyResult<()> {
        let targets = targets.iter().map(|name| tensorkiln::target(name));
        let mut compiler = Compiler::new(targets.collect::<Result<_, _>>().map_err(error)?);
        compiler.stored = store.parse().map_err(error)?;
        compiler.options.buckets = self.buckets.clone();
        py.detach(|| compiler.save_model(&self.source, &self.limits, path))
            .map_err(error)
    }

    fn snapshot(&self, py: Python<'_>, target: &str, stage: &str) -> PyResult<String> {
        let stage = stage.parse().map_err(error)?;
        let text = py.detach(|| {
            let (graph, mut options) = self.lowering()?;
            if self.buckets.is_empty() {
                tensorkiln::keep_extremes(&mut options.buckets);
            }
            tensorkiln::snapshot(&graph, &tensorkiln::target(target)?, stage, &options)
        });
        text.map_err(error)
    }

    /// The plan's figures and dispatches, as JSON.
    fn inspect(&self, py: Python<'_>, target: &str) -> PyResult<String> {
        let plan = py.detach(|| self.plan(target)).map_err(error)?;
        let buckets = plan.schedules.iter().map(|schedule| {
            let kernels = tensorkiln::dispatches(&plan, schedule)
                .into_iter()
                .map(|run| {
                    json!({
                        "device": run.selected.device.to_string(),
                        "description": tensorkiln::describe(run.selected),
                        "tier": run.selected.config.tier,
                        "reads": run.reads,
                        "writes": run.writes,
                    })
                });
            let mut bucket = json!(Counts::new(&plan, schedule));
            bucket["bounds"] = json!(schedule.bucket);
            bucket["kernels"] = kernels.collect();
            bucket
        });
        let Summary { devices, notes, .. } = Summary::new(&plan);
        let buckets: Vec<_> = buckets.collect();
        Ok(json!({"devices": devices, "buckets": buckets, "notes": notes}).to_string())
    }
}
