//! The expression of one element of a value, down to the loads of stored values.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use tensorkiln_ir::{
    Argument, Body, COLUMN, DType, Dim, Expr, ExprId, Exprs, Function, Graph, Kernel, Node, Number,
    Op, ROW, Recipe, Reducer, Reduction, Slot, Store, Value,
};

use crate::roots::{Roots, is_ranking};
use crate::shape::{count, given, outermost, storage};
use crate::task::{Operand, Task};

/// The most elements of the graph's values that go into one element of a root.
const MAX_ELEMENTS: usize = 2048;

/// The distance between neighbours along each axis, for the states that are not row-major.
pub(crate) type Strides = HashMap<Value, [usize; 4]>;

/// Why a root's kernel cannot be written as it stands.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Obstacle {
    /// This matmul or reduction does not fit the kernel's rows and columns.
    Unfit(Value),
    /// The kernel is too large.
    Size,
}

/// A kernel that is being written.
pub(crate) struct Writer<'w> {
    pub(crate) graph: &'w Graph,
    roots: &'w Roots<'w>,
    strides: &'w Strides,
    root: Value,
    /// The axes that the kernel's rows count through.
    rows: &'w [Dim],
    pub(crate) exprs: Exprs,
    pub(crate) reductions: Vec<Reduction>,
    /// A matmul reads each row anyway, so it may reduce one that repeats, as for experts.
    pub(crate) is_matmul: bool,
    /// In an epilogue, the input of the matmul.
    pub(crate) epilogue_of: Option<Value>,
    /// The matmuls that the epilogue reads, each with its column.
    pub(crate) lanes: IndexSet<(Value, ExprId)>,
    arguments: IndexMap<Operand, Argument>,
    known: HashMap<(Value, Vec<ExprId>, Option<Value>), ExprId>,
}

impl<'w> Writer<'w> {
    pub(crate) fn new(
        graph: &'w Graph,
        roots: &'w Roots<'w>,
        strides: &'w Strides,
        root: Value,
        rows: &'w [Dim],
    ) -> Self {
        Writer {
            graph,
            roots,
            strides,
            root,
            rows,
            exprs: Exprs::default(),
            reductions: Vec::new(),
            is_matmul: false,
            epilogue_of: None,
            lanes: IndexSet::new(),
            arguments: IndexMap::new(),
            known: HashMap::new(),
        }
    }

    pub(crate) fn finish(self, body: Body) -> Result<Task, Obstacle> {
        let (operands, arguments): (Vec<_>, _) = self.arguments.into_iter().unzip();
        if operands.len() > Kernel::MAX_ARGUMENTS {
            return Err(Obstacle::Size);
        }
        Ok(Task {
            kernel: Kernel {
                arguments,
                exprs: self.exprs,
                body,
            },
            operands,
        })
    }

    pub(crate) fn slot(&mut self, operand: Operand, argument: Argument) -> Slot {
        self.arguments.insert_full(operand, argument).0
    }

    /// The position along each axis of `shape` that a variable counts through.
    pub(crate) fn counted(&mut self, id: usize, shape: &[Dim]) -> Vec<ExprId> {
        let flat = self.exprs.add(Expr::Variable {
            id,
            bound: count(shape),
        });
        unflatten(&mut self.exprs, flat, shape)
    }

    /// Moves an index out of the padding, where the values that it reads may have no memory.
    pub(crate) fn unpadded(&mut self, index: &[ExprId], shape: &[Dim]) -> Vec<ExprId> {
        let outermost = outermost(shape);
        let axes = index.iter().zip(shape).enumerate();
        axes.map(|(axis, (&at, &dim))| {
            if axis > outermost {
                self.clamp(at, dim)
            } else {
                at
            }
        })
        .collect()
    }

    /// The store of the root's element at `index` of the shape that its kernel walks.
    pub(crate) fn store(&mut self, index: &[ExprId]) -> Result<Store, Obstacle> {
        let (graph, root) = (self.graph, self.root);
        let source = walked(graph, root);
        let shape = &graph[source].ty.shape;
        let unpadded = self.unpadded(index, shape);
        if is_ranking(graph, &graph[root]) {
            return self.ranked(source, index, &unpadded);
        }
        let value = self.element(source, &unpadded)?;
        let mut index = index.to_vec();
        if let (Op::Scatter, &[_, indices, rows]) = (&graph[root].op, &graph[root].operands[..]) {
            let in_rows = self.reshaped(&index, shape, &graph[rows].ty.shape);
            let state = &graph[root].ty.shape;
            let leading = &state[..=state.len() - in_rows.len()];
            let chosen = self.element(indices, &in_rows[..1])?;
            let chosen = self.clamp(chosen, count(leading).into());
            index = [&unflatten(&mut self.exprs, chosen, leading), &in_rows[1..]].concat();
        }
        let (slot, _, index) = self.locate(root, &index, true);
        Ok(Store { slot, index, value })
    }

    /// Stores the position of an element of `x` at its rank, if that is among those of the root.
    fn ranked(
        &mut self,
        x: Value,
        index: &[ExprId],
        unpadded: &[ExprId],
    ) -> Result<Store, Obstacle> {
        use Function::{Equal, Less, LessEqual, Select};
        let last = index.len() - 1;
        let (place, dim) = (index[last], self.graph[x].ty.shape[last]);
        let column = self.counted(COLUMN, &[dim])[0];
        let own = self.element(x, unpadded)?;
        let other = self.element(x, &[&unpadded[..last], &[column]].concat())?;

        let lowest = self.exprs.add(Expr::Float(Number(f64::NEG_INFINITY)));
        let [own, other] = [own, other].map(|value| {
            let is_number = self.apply(Equal, [value, value]);
            self.apply(Select, [is_number, value, lowest])
        });
        let earlier = self.apply(Less, [column, place]);
        let [at_least, above] = [LessEqual, Less].map(|order| self.apply(order, [own, other]));
        let better = self.apply(Select, [earlier, at_least, above]);
        self.reductions.push(Reduction {
            by: Reducer::Sum,
            length: dim.bound,
            value: self.exprs.add(Expr::Convert(DType::F32, better)),
        });
        let rank = self.exprs.add(Expr::Reduced(0));
        let rank = self.exprs.add(Expr::Convert(DType::I32, rank));

        let (slot, _, at) = self.locate(self.root, &[&index[..last], &[rank]].concat(), true);
        let kept = self.graph[self.root].ty.shape[last].bound;
        let [kept, nowhere] = [kept as i64, -1].map(|number| self.exprs.int(number));
        let is_kept = self.apply(Less, [rank, kept]);
        let index = self.apply(Select, [is_kept, at, nowhere]);
        Ok(Store {
            slot,
            index,
            value: place,
        })
    }

    fn apply(&mut self, function: Function, operands: impl Into<Vec<ExprId>>) -> ExprId {
        self.exprs.add(Expr::Apply(function, operands.into()))
    }

    pub(crate) fn element(&mut self, value: Value, index: &[ExprId]) -> Result<ExprId, Obstacle> {
        let key = (value, index.to_vec(), self.epilogue_of);
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        if self.known.len() > MAX_ELEMENTS {
            return Err(Obstacle::Size);
        }
        let node = &self.graph[value];
        let element = if given(node) || (self.roots.contains(value) && value != self.root) {
            let (slot, dtype, index) = self.locate(value, index, false);
            self.exprs.add(Expr::Load { slot, dtype, index })
        } else {
            self.compute(value, node, index)?
        };
        self.known.insert(key, element);
        Ok(element)
    }

    fn compute(&mut self, value: Value, node: &Node, index: &[ExprId]) -> Result<ExprId, Obstacle> {
        let graph = self.graph;
        let shape_of = |operand: Value| &graph[operand].ty.shape[..];
        let mut inner = index.to_vec();
        match (&node.op, &node.operands[..]) {
            (Op::Iota, _) => return Ok(index[0]),
            (Op::Constant { values }, _) if node.ty.dtype == DType::I32 => {
                return Ok(self.exprs.int(DType::I32.round(values[0].0) as i64));
            }
            (Op::Constant { values }, _) => return Ok(self.exprs.add(Expr::Float(values[0]))),
            (&Op::Map(function), operands) => {
                let operands = operands.iter().map(|&operand| self.element(operand, index));
                let operands = operands.collect::<Result<_, _>>()?;
                return Ok(self.exprs.add(Expr::Apply(function, operands)));
            }
            (Op::Cast, &[x]) => {
                let x = self.element(x, index)?;
                let computed = self.exprs.add(Expr::Convert(node.ty.dtype.computed(), x));
                return Ok(self.exprs.add(Expr::Convert(node.ty.dtype, computed)));
            }
            (&Op::Concat { axis }, &[first, second]) => {
                return self.concat(axis, [first, second], index);
            }
            (&Op::Reduce { by }, &[x]) => return self.reduce(value, by, x, index),
            (Op::MatMul, &[input, ..]) => return self.lane(value, input, index),

            (Op::Reshape, &[x]) => inner = self.reshaped(index, &node.ty.shape, shape_of(x)),
            (Op::Permute { axes }, _) => axes
                .iter()
                .zip(index)
                .for_each(|(&axis, &at)| inner[axis] = at),
            (&Op::Slice { axis, start, step }, _) => {
                let terms = vec![(index[axis], step as i64)];
                inner[axis] = self.exprs.add(Expr::Sum {
                    terms,
                    offset: start as i64,
                });
            }
            (Op::Broadcast, &[x]) => {
                let kept = index[index.len() - shape_of(x).len()..]
                    .iter()
                    .zip(shape_of(x));
                inner = kept
                    .map(|(&at, dim)| {
                        if dim.bound == 1 {
                            self.exprs.int(0)
                        } else {
                            at
                        }
                    })
                    .collect();
            }
            (Op::Gather, &[table, indices]) => {
                let (outer, rest) = index.split_at(shape_of(indices).len());
                let chosen = self.element(indices, outer)?;
                inner = [&[self.clamp(chosen, shape_of(table)[0])], rest].concat();
            }
            (op, _) => unreachable!("{op} is expanded, or is a root"),
        }
        self.element(node.operands[0], &inner)
    }

    fn concat(
        &mut self,
        axis: usize,
        halves: [Value; 2],
        index: &[ExprId],
    ) -> Result<ExprId, Obstacle> {
        let lengths = halves.map(|half| self.graph[half].ty.shape[axis]);
        let border = self.exprs.int(lengths[0].bound as i64);
        let in_first = self.apply(Function::Less, [index[axis], border]);
        let (terms, constant) = self.exprs.linear(in_first);
        let mut half = |half: usize| {
            let offset = -((half * lengths[0].bound) as i64);
            let mut inner = index.to_vec();
            let moved = self.exprs.add(Expr::Sum {
                terms: vec![(index[axis], 1)],
                offset,
            });
            inner[axis] = self.clamp(moved, lengths[half]);
            self.element(halves[half], &inner)
        };
        if terms.is_empty() {
            return half(usize::from(constant == 0));
        }
        let operands = [in_first, half(0)?, half(1)?];
        Ok(self.apply(Function::Select, operands))
    }

    /// A reduction joins a kernel that needs it once for each row.
    fn reduce(
        &mut self,
        result: Value,
        by: Reducer,
        x: Value,
        index: &[ExprId],
    ) -> Result<ExprId, Obstacle> {
        let by_column = index.iter().any(|&at| self.exprs.reads_column(at));
        let repeated = self.graph[result].ty.count() < count(self.rows) && !self.is_matmul;
        if self.epilogue_of.is_some() || by_column || repeated {
            return Err(Obstacle::Unfit(result));
        }
        let last = index.len() - 1;
        let dim = self.graph[x].ty.shape[last];
        let column = self.counted(COLUMN, &[dim])[0];
        let inner = [&index[..last], &[self.clamp(column, dim)]].concat();
        let mut value = self.element(x, &inner)?;
        if let Some(symbol) = dim.symbol {
            let length = self.exprs.add(Expr::Length(symbol));
            let inside = self.apply(Function::Less, [column, length]);
            let identity = self.exprs.add(Expr::Float(Number(by.identity())));
            value = self.apply(Function::Select, [inside, value, identity]);
        }
        self.reductions.push(Reduction {
            by,
            length: dim.bound,
            value,
        });
        Ok(self.exprs.add(Expr::Reduced(self.reductions.len() - 1)))
    }

    /// A matmul is read by its own epilogue, in the row that is being computed.
    fn lane(&mut self, matmul: Value, input: Value, index: &[ExprId]) -> Result<ExprId, Obstacle> {
        let last = index.len() - 1;
        let rows = &self.graph[matmul].ty.shape[..last];
        let own = self.counted(ROW, rows);
        let own = self.unpadded(&own, rows);
        let [wanted, own] =
            [&index[..last], &own].map(|index| flatten(&mut self.exprs, index, rows));
        if self.epilogue_of != Some(input) || wanted != own {
            return Err(Obstacle::Unfit(matmul));
        }
        let lane = self.lanes.insert_full((matmul, index[last])).0;
        Ok(self.exprs.add(Expr::Lane(lane)))
    }

    /// The argument that holds a stored value, its type there, and the position of an element.
    fn locate(&mut self, value: Value, index: &[ExprId], written: bool) -> (Slot, DType, ExprId) {
        let (operand, dtype) = operand(self.graph, value);
        let position = match self
            .graph
            .state_of(value)
            .and_then(|state| self.strides.get(&state))
        {
            Some(strides) => strided(&mut self.exprs, index, strides),
            None => flatten(&mut self.exprs, index, &self.graph[value].ty.shape),
        };
        (
            self.slot(operand, Argument { dtype, written }),
            dtype,
            position,
        )
    }

    fn reshaped(&mut self, index: &[ExprId], from: &[Dim], to: &[Dim]) -> Vec<ExprId> {
        let flat = flatten(&mut self.exprs, index, from);
        unflatten(&mut self.exprs, flat, to)
    }

    fn clamp(&mut self, mut value: ExprId, dim: Dim) -> ExprId {
        if let Some(symbol) = dim.symbol {
            let terms = vec![(self.exprs.add(Expr::Length(symbol)), 1)];
            let last = self.exprs.add(Expr::Sum { terms, offset: -1 });
            value = self.apply(Function::Min, [value, last]);
        }
        self.exprs.add(Expr::Clamp {
            value,
            length: dim.bound,
        })
    }
}

/// The value whose elements a root's kernel walks over.
pub(crate) fn walked(graph: &Graph, root: Value) -> Value {
    match graph[root].op {
        Op::Scatter => storage(graph, graph[root].operands[2]),
        _ if is_ranking(graph, &graph[root]) => graph[root].operands[0],
        _ => root,
    }
}

/// What holds a stored value, and its element type there.
pub(crate) fn operand(graph: &Graph, value: Value) -> (Operand, DType) {
    let value = storage(graph, value);
    let Node { op, ty, .. } = &graph[value];
    let recipe = match op {
        Op::Weight { name } => Recipe::Decoded(name.clone(), ty.clone()),
        Op::Constant { values } if values.len() > 1 => Recipe::Literal(ty.dtype, values.clone()),
        _ => {
            return (
                Operand::Value(graph.state_of(value).unwrap_or(value)),
                ty.dtype,
            );
        }
    };
    (Operand::Constant(recipe), ty.dtype.computed())
}

fn strided(exprs: &mut Exprs, index: &[ExprId], strides: &[usize]) -> ExprId {
    let terms = index
        .iter()
        .zip(strides)
        .map(|(&at, &stride)| (at, stride as i64))
        .collect();
    exprs.add(Expr::Sum { terms, offset: 0 })
}

fn row_major(shape: &[Dim]) -> Vec<usize> {
    (1..=shape.len())
        .map(|axis| count(&shape[axis..]))
        .collect()
}

fn flatten(exprs: &mut Exprs, index: &[ExprId], shape: &[Dim]) -> ExprId {
    strided(exprs, index, &row_major(shape))
}

pub(crate) fn unflatten(exprs: &mut Exprs, flat: ExprId, shape: &[Dim]) -> Vec<ExprId> {
    let digit = |(dim, stride): (&Dim, usize)| {
        let quotient = exprs.add(Expr::Quotient(flat, stride));
        exprs.add(Expr::Remainder(quotient, dim.bound))
    };
    shape.iter().zip(row_major(shape)).map(digit).collect()
}
