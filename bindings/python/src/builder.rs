//! Collects a graph. Python names a tensor by its value's number, and an op as the text form does.

use std::sync::Mutex;

use pyo3::prelude::*;
use tensorkiln::ir::{self, Dim, Graph, Op, Tensor, Type, Value};

use crate::{error, lock};

/// An element type, and for each axis its bound and its symbol.
type Spelled = (String, Vec<(usize, Option<usize>)>);

#[pyclass(frozen, module = "tensorkiln._native")]
#[derive(Default)]
pub struct Builder(Mutex<ir::Builder>);

impl Builder {
    pub fn graph(&self) -> PyResult<Graph> {
        lock(&self.0).clone().finish().map_err(error)
    }
}

fn tensor(builder: &ir::Builder, value: usize) -> PyResult<Tensor<'_>> {
    let tensor = builder.tensor(Value(value));
    tensor.ok_or_else(|| error("the tensor is not of this graph"))
}

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Self {
        Builder::default()
    }

    fn symbol(&self, name: &str, bound: usize) -> Option<usize> {
        lock(&self.0).symbol(name, bound).symbol
    }

    /// Adds `op`, which is JSON. After an error the graph is as it was, but for unused nodes.
    fn apply(
        &self,
        op: &str,
        operands: Vec<usize>,
        ty: Option<Spelled>,
    ) -> PyResult<(usize, Spelled)> {
        let unknown = |_| error(format!("{op} is not an op, or its attributes are wrong"));
        let op: Op = serde_json::from_str(op).map_err(unknown)?;
        let parse = |(dtype, shape): Spelled| -> PyResult<Type> {
            let shape = shape
                .into_iter()
                .map(|(bound, symbol)| Dim { bound, symbol });
            Ok(Type::new(dtype.parse().map_err(error)?, shape))
        };
        let builder = lock(&self.0);
        let operands = operands.into_iter().map(|value| tensor(&builder, value));
        let operands: Vec<Tensor<'_>> = operands.collect::<PyResult<_>>()?;
        let result = match (op, operands.split_first()) {
            (Op::Map(function), Some((first, others))) => first.map(function, others),
            (op, _) => builder.apply(op, &operands, ty.map(parse).transpose()?),
        };
        if let Some(mistake) = builder.take_error() {
            return Err(error(mistake.reason));
        }
        let Type { dtype, shape } = result.ty();
        let shape = shape.iter().map(|dim| (dim.bound, dim.symbol)).collect();
        Ok((result.value().0, (dtype.to_string(), shape)))
    }

    fn output(&self, name: &str, value: usize) -> PyResult<()> {
        let builder = lock(&self.0);
        builder.output(name, tensor(&builder, value)?);
        Ok(())
    }

    fn text(&self) -> PyResult<String> {
        Ok(self.graph()?.to_string())
    }
}
