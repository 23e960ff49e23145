//! Runs a graph in f64, as plainly as possible. It shares no index arithmetic with the compiler.

use std::collections::HashMap;
use std::rc::Rc;

use crate::{DType, Graph, GraphError, Node, Op, Value, Weights, expand};

/// A tensor's elements in row-major order. Integers are held exactly.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Array {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The elements.
    pub data: Vec<f64>,
}

impl Array {
    /// An array whose element at each index is `element(index)`.
    fn generate(shape: Vec<usize>, mut element: impl FnMut(&[usize]) -> f64) -> Array {
        let mut index = vec![0; shape.len()];
        let next = |_| {
            let value = element(&index);
            for (position, &length) in index.iter_mut().zip(&shape).rev() {
                *position += 1;
                if *position < length {
                    break;
                }
                *position = 0;
            }
            value
        };
        let data = (0..shape.iter().product()).map(next).collect();
        Array { shape, data }
    }

    /// The element whose position along each axis is `position(axis)`.
    fn at(&self, position: impl Fn(usize) -> usize) -> f64 {
        let axes = self.shape.iter().enumerate();
        self.data[axes.fold(0, |flat, (axis, length)| flat * length + position(axis))]
    }
}

/// The reference for every backend. It keeps a graph's state between runs.
#[derive(Debug)]
pub struct Interpreter {
    graph: Graph,
    /// Weights, and the current version of each state.
    kept: HashMap<Value, Rc<Array>>,
}

impl Interpreter {
    /// Decodes the weights of `graph`.
    pub fn new(graph: &Graph, weights: &dyn Weights) -> Result<Self, GraphError> {
        graph.verify()?;
        let graph = expand(graph, |_, node| {
            node.op == Op::MatMul && node.operands.len() == 2
        })?;
        let mut kept = HashMap::new();
        for (value, Node { op, ty, .. }) in graph.iter() {
            let data = match op {
                Op::State { .. } => vec![0.0; ty.count()],
                Op::Weight { name } => {
                    let bytes = weights
                        .typed(name, ty)
                        .map_err(|e| GraphError::new("weights", e))?;
                    ty.dtype.numbers(bytes, ty.count())
                }
                _ => continue,
            };
            kept.insert(
                value,
                Rc::new(Array {
                    shape: ty.bounds(),
                    data,
                }),
            );
        }
        Ok(Interpreter { graph, kept })
    }

    /// The outputs, in the graph's order, when each symbol has its entry in `lengths`.
    pub fn run(
        &mut self,
        lengths: &[usize],
        inputs: &HashMap<String, Vec<f64>>,
    ) -> Result<Vec<Array>, GraphError> {
        let values = self.trace(lengths, inputs)?;
        let outputs = self.graph.outputs.iter();
        Ok(outputs.map(|(_, v)| (*values[v.0]).clone()).collect())
    }

    /// The graph that it runs, in which only matmuls are not expanded.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Like [`run`](Self::run), but gives the value of every node of [`graph`](Self::graph).
    pub fn trace(
        &mut self,
        lengths: &[usize],
        inputs: &HashMap<String, Vec<f64>>,
    ) -> Result<Vec<Rc<Array>>, GraphError> {
        self.trace_with(lengths, inputs, &mut |_, _| None)
    }

    /// The same, where `replace` sees each value and may give another to go on with.
    pub fn trace_with(
        &mut self,
        lengths: &[usize],
        inputs: &HashMap<String, Vec<f64>>,
        replace: &mut dyn FnMut(Value, &Array) -> Option<Array>,
    ) -> Result<Vec<Rc<Array>>, GraphError> {
        let mut values: Vec<Rc<Array>> = Vec::with_capacity(self.graph.nodes.len());
        for (value, node) in self.graph.iter() {
            let shape: Vec<usize> = node
                .ty
                .shape
                .iter()
                .map(|dim| dim.length(lengths))
                .collect();
            let array = if let Op::Input { name } = &node.op {
                let count: usize = shape.iter().product();
                let given = inputs.get(name).filter(|data| data.len() == count);
                let given = given.ok_or(GraphError::new(name, format!("needs {count} values")))?;
                Rc::new(Array {
                    shape,
                    data: given.clone(),
                })
            } else if let Some(kept) = self.kept.get(&value) {
                kept.clone()
            } else if let Some(recurrence) = self.graph.recurrence(node) {
                let operands = Vec::from_iter(node.operands.iter().map(|v| &values[v.0].data[..]));
                let mut state = Array::clone(&values[node.operands[0].0]);
                let data = recurrence.evaluate(
                    &mut state.data,
                    [operands[1], operands[2]],
                    &operands[3..],
                    |function, a, b| function.evaluate(&[a, b], false),
                );
                self.kept.insert(node.operands[0], Rc::new(state));
                Rc::new(Array { shape, data })
            } else {
                let operands: Vec<&Array> = node.operands.iter().map(|v| &*values[v.0]).collect();
                Rc::new(evaluate(node, shape, &operands))
            };
            let array = replace(value, &array).map_or(array, Rc::new);
            if let Some(state) = self.graph.state_of(value) {
                self.kept.insert(state, array.clone());
            }
            values.push(array);
        }
        Ok(values)
    }
}

fn clamp(index: f64, length: usize) -> usize {
    (index as usize).min(length.saturating_sub(1))
}

/// The result of one node of [`Interpreter::graph`], with this `shape`.
///
/// # Panics
/// If the node is an input, a weight, a state, a recurrence or a composite op, or the arrays do not fit it.
pub fn evaluate(node: &Node, shape: Vec<usize>, operands: &[&Array]) -> Array {
    let (dtype, rank, count) = (node.ty.dtype, shape.len(), shape.iter().product());
    let data = match (&node.op, operands) {
        (Op::Constant { values }, []) => values
            .iter()
            .cycle()
            .take(count)
            .map(|number| dtype.round(number.0))
            .collect(),
        (Op::Iota, []) => (0..count).map(|i| i as f64).collect(),
        (Op::Reshape, [x]) => x.data.clone(),
        (Op::Cast, [x]) => x.data.iter().map(|&value| dtype.round(value)).collect(),
        (Op::Permute { axes }, [x]) => {
            let mut moved_to = vec![0; rank];
            axes.iter()
                .enumerate()
                .for_each(|(to, &from)| moved_to[from] = to);
            return Array::generate(shape, |i| x.at(|axis| i[moved_to[axis]]));
        }
        (&Op::Slice { axis, start, step }, [x]) => {
            let position = |i: &[usize], a| if a == axis { start + step * i[a] } else { i[a] };
            return Array::generate(shape, |i| x.at(|a| position(i, a)));
        }
        (Op::Broadcast, [x]) => {
            let added = rank - x.shape.len();
            return Array::generate(shape, |i| x.at(|a| i[added + a].min(x.shape[a] - 1)));
        }
        (&Op::Concat { axis }, [a, b]) => {
            return Array::generate(shape, |i| match i[axis].checked_sub(a.shape[axis]) {
                None => a.at(|at| i[at]),
                Some(past) => b.at(|at| if at == axis { past } else { i[at] }),
            });
        }
        (Op::Map(function), _) => {
            let element = |i: usize| {
                let values = [0, 1, 2].map(|n| operands.get(n).map_or(0.0, |x| x.data[i]));
                function.evaluate(&values, dtype == DType::I32)
            };
            (0..count).map(element).collect()
        }
        (Op::Reduce { by }, [x]) => {
            let width = x.shape[rank - 1];
            let combine = |total, &value| by.function().evaluate(&[total, value], false);
            let row = |i: usize| {
                x.data[i * width..][..width]
                    .iter()
                    .fold(by.identity(), combine)
            };
            (0..count).map(row).collect()
        }
        (Op::Gather, [table, indices]) => {
            let width: usize = table.shape[1..].iter().product();
            let row = |&index: &f64| table.data.iter().skip(clamp(index, table.shape[0]) * width);
            let padded = |index| {
                row(index)
                    .chain(&[f64::NAN; 1][..])
                    .cycle()
                    .take(width)
                    .copied()
            };
            indices.data.iter().flat_map(padded).collect()
        }
        (Op::Scatter, [state, indices, rows]) => {
            let width: usize = rows.shape[1..].iter().product();
            let mut data = state.data.clone();
            for (&index, row) in indices.data.iter().zip(rows.data.chunks(width)) {
                let slots = &mut data[clamp(index, count / width) * width..];
                slots
                    .iter_mut()
                    .zip(row)
                    .for_each(|(slot, &value)| *slot = dtype.round(value));
            }
            data
        }
        (Op::MatMul, [x, w]) => {
            let (depth, columns) = (x.shape[rank - 1], shape[rank - 1]);
            let rows_per_matrix = if w.shape.len() > 2 {
                shape[rank - 2]
            } else {
                usize::MAX
            };
            let element = |i: usize| {
                let (row, column) = (i / columns, i % columns);
                let weights = &w.data[(row / rows_per_matrix * columns + column) * depth..];
                x.data[row * depth..][..depth]
                    .iter()
                    .zip(weights)
                    .map(|(a, b)| a * b)
                    .sum()
            };
            (0..count).map(element).collect()
        }
        (op, _) => unreachable!("{op} is expanded, or is verified to have other operands"),
    };
    Array { shape, data }
}
