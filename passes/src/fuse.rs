//! Writes a kernel for each root. What does not fit into it becomes a root too.

use tensorkiln_ir::{
    Argument, Attention, AttentionKernel, Body, COLUMN, Cache, CacheRole, CacheType, DType, Dim,
    Experts, Expr, ExprId, Exprs, Function, Graph, Kernel, Lookup, MatMul, Matrix, Nest, Number,
    Op, Part, Prologue, ROW, Recipe, Rows, Type, Value,
};

use crate::element::{Obstacle, Strides, Writer, operand, unflatten, walked};
use crate::roots::{Roots, is_lookup, is_ranking};
use crate::shape::{cache_types, caches, count, extent, outermost, viewed};
use crate::task::{Operand, Task};

/// The most dot products for one column of a matmul, and the most stores.
const MAX_LANES: usize = 2;
const MAX_STORES: usize = 4;
/// The variable of a root's first axis, while an epilogue is being written.
const FIRST_AXIS: usize = 2;

/// The strides of each KV cache, given the order of its axes in memory.
pub(crate) fn cache_strides(
    graph: &Graph,
    order: impl Fn(Value, CacheRole) -> [usize; 4],
) -> Strides {
    let caches = graph.nodes.iter().flat_map(|node| caches(graph, node));
    let strides = |(cache, role): (Value, Option<CacheRole>)| {
        let state = graph.state_of(cache)?;
        let (mut strides, mut stride) = ([0; 4], 1);
        let order = role.map_or(CacheType::SCALE_ORDER, |role| order(state, role));
        for axis in order.into_iter().rev() {
            strides[axis] = stride;
            stride *= graph[state].ty.shape[axis].bound;
        }
        Some((state, strides))
    };
    caches.filter_map(strides).collect()
}

/// The tasks, in an order in which they can run.
pub(crate) fn fuse<'g>(graph: &'g Graph, mut roots: Roots<'g>, strides: &'g Strides) -> Vec<Task> {
    let mut tasks = Vec::new();
    for (root, node) in graph.iter().rev() {
        while roots.contains(root) {
            match (Fusion {
                graph,
                roots: &roots,
                strides,
                root,
            })
            .task()
            {
                Ok(task) => {
                    tasks.push(task);
                    break;
                }
                Err(Obstacle::Unfit(value)) => {
                    assert!(roots.insert(value), "a root is never unfit")
                }
                Err(Obstacle::Size) => {
                    let computed = node.operands.iter().map(|&operand| viewed(graph, operand));
                    let computed = computed.filter(|&operand| !graph[operand].operands.is_empty());
                    assert!(
                        computed.filter(|&operand| roots.insert(operand)).count() > 0,
                        "one op is never too large"
                    );
                }
            }
        }
    }
    tasks.reverse();
    tasks
}

struct Fusion<'f> {
    graph: &'f Graph,
    roots: &'f Roots<'f>,
    strides: &'f Strides,
    root: Value,
}

impl<'f> Fusion<'f> {
    fn task(&self) -> Result<Task, Obstacle> {
        let node = &self.graph[self.root];
        if let Op::Attention(settings) = node.op {
            return Ok(self.attention(settings));
        } else if let Some(recurrence) = self.graph.recurrence(node) {
            let operands = node
                .operands
                .iter()
                .map(|&value| operand(self.graph, value));
            let mut task = self.anchor(Body::Recurrence(recurrence), operands.collect());
            task.kernel.arguments[0].written = true;
            return Ok(task);
        } else if is_lookup(self.graph, node) {
            return Ok(self.lookup());
        } else if is_ranking(self.graph, node) {
            return self.loops(self.shape().len());
        }
        // A symbolic outermost axis always counts rows.
        let shape = self.shape();
        let least = if extent(shape).symbol.is_some() {
            outermost(shape) + 1
        } else {
            0
        };
        let obstacle = match self.loops(least.max(shape.len().saturating_sub(1))) {
            Err(Obstacle::Unfit(obstacle)) => obstacle,
            other => return other,
        };
        if self.graph[obstacle].op == Op::MatMul {
            return self.matmul(obstacle);
        }
        let per_row = |&split: &usize| count(&shape[..split]) == self.graph[obstacle].ty.count();
        let other_rows = (least..=shape.len())
            .find(per_row)
            .map(|split| self.loops(split));
        match other_rows {
            Some(Ok(task)) => Ok(task),
            // A root that is a reduction fits no other rows than its own.
            Some(Err(next)) if !matches!(next, Obstacle::Unfit(value) if value == self.root) => {
                Err(next)
            }
            _ => Err(Obstacle::Unfit(obstacle)),
        }
    }

    fn shape(&self) -> &'f [Dim] {
        &self.graph[walked(self.graph, self.root)].ty.shape
    }

    fn writer(&self, rows: &'f [Dim]) -> Writer<'f> {
        Writer::new(self.graph, self.roots, self.strides, self.root, rows)
    }

    /// A loop nest whose rows are the axes before `split`.
    fn loops(&self, split: usize) -> Result<Task, Obstacle> {
        let (rows, columns) = self.shape().split_at(split);
        let mut writer = self.writer(rows);
        let index = [writer.counted(ROW, rows), writer.counted(COLUMN, columns)].concat();
        let stores = vec![writer.store(&index)?];
        let reductions = std::mem::take(&mut writer.reductions);
        writer.finish(Body::Loops(vec![Nest {
            rows: extent(rows),
            columns: count(columns),
            reductions,
            stores,
        }]))
    }

    /// A matmul with the root as its epilogue. The axes of the root that choose a row of weights
    /// become its columns. The others, as the two halves of a RoPE pair, become separate stores.
    fn matmul(&self, first: Value) -> Result<Task, Obstacle> {
        let (graph, shape, unfit) = (self.graph, self.shape(), Obstacle::Unfit(first));
        let input = graph[first].operands[0];
        let (depth, input_rows) = graph[input].ty.shape.split_last().ok_or(unfit)?;
        let split = (0..=shape.len()).find(|&split| extent(&shape[..split]) == extent(input_rows));
        let (rows, rest) = shape.split_at(split.ok_or(unfit)?);
        let epilogue = |writer: &mut Writer<'f>, fixed: &dyn Fn(usize) -> Option<usize>| {
            let mut index = writer.counted(ROW, rows);
            index.extend(
                rest.iter()
                    .enumerate()
                    .map(|(axis, dim)| match fixed(axis) {
                        Some(at) => writer.exprs.int(at as i64),
                        None => writer.exprs.add(Expr::Variable {
                            id: FIRST_AXIS + axis,
                            bound: dim.bound,
                        }),
                    }),
            );
            writer.epilogue_of = Some(input);
            writer.store(&index).map_err(|obstacle| match obstacle {
                Obstacle::Unfit(reduction) if graph[reduction].op != Op::MatMul => unfit,
                other => other,
            })
        };

        let mut trial = self.writer(rows);
        epilogue(&mut trial, &|_| None)?;
        let chooses = |axis: usize| {
            let is_axis =
                |expr: &Expr| matches!(expr, Expr::Variable { id, .. } if *id == FIRST_AXIS + axis);
            trial
                .lanes
                .iter()
                .any(|&(_, column)| trial.exprs.reads(column, is_axis))
        };
        let keep = |wanted: bool| -> Vec<Dim> {
            let axes = rest.iter().enumerate();
            axes.map(|(axis, &dim)| {
                if chooses(axis) == wanted {
                    dim
                } else {
                    1.into()
                }
            })
            .collect()
        };
        let (columns, unrolled) = (keep(true), keep(false));
        if count(&unrolled) > MAX_STORES || rest.iter().any(|dim| dim.symbol.is_some()) {
            return Err(unfit);
        }

        let mut writer = self.writer(input_rows);
        writer.is_matmul = true;
        let mut prologue = prologue(&mut writer, input)?;
        let stores = (0..count(&unrolled)).map(|store| {
            let digit = |axis: usize| store / count(&unrolled[axis + 1..]) % unrolled[axis].bound;
            epilogue(&mut writer, &|axis| (!chooses(axis)).then(|| digit(axis)))
        });
        let mut stores = stores.collect::<Result<Vec<_>, _>>()?;
        let matrix = matrix(&writer, &columns)?;

        let mut exprs = Exprs::default();
        let column = exprs.add(Expr::Variable {
            id: COLUMN,
            bound: count(&columns),
        });
        let axes = unflatten(&mut exprs, column, &columns);
        let mut finished = |id: &mut ExprId| {
            *id = exprs.import(&writer.exprs, *id, &mut |exprs, expr| match expr {
                Expr::Variable { id, .. } if id >= FIRST_AXIS => axes[id - FIRST_AXIS],
                other => exprs.add(other),
            });
        };
        prologue
            .reductions
            .iter_mut()
            .for_each(|reduction| finished(&mut reduction.value));
        [&mut prologue.value, &mut prologue.scale]
            .into_iter()
            .for_each(&mut finished);
        stores
            .iter_mut()
            .flat_map(|store| [&mut store.index, &mut store.value])
            .for_each(finished);
        writer.exprs = exprs;

        let (dtype, columns, lanes) = (matrix.dtype, count(&columns), matrix.lanes.len());
        let experts = graph[first].operands.get(2).map(|&chosen| {
            let (chosen, dtype) = operand(graph, chosen);
            let chosen = writer.slot(
                chosen,
                Argument {
                    dtype,
                    written: false,
                },
            );
            Experts {
                count: matrix.columns / columns,
                chosen,
            }
        });
        let second = graph[first].operands[1];
        let weights = writer.slot(
            match graph[second].op {
                Op::Weight { .. } => Operand::Constant(Recipe::Packed(matrix)),
                _ => operand(graph, second).0,
            },
            Argument {
                dtype,
                written: false,
            },
        );
        let parts = vec![Part {
            weights,
            layout: dtype.into(),
            columns,
            lanes,
            stores,
        }];
        writer.finish(Body::MatMul(MatMul {
            rounds: self.graph.rounds,
            rows: extent(input_rows),
            depth: depth.bound,
            prologue,
            experts,
            parts,
        }))
    }

    fn lookup(&self) -> Task {
        let (table, indices) = (
            self.graph[self.root].operands[0],
            self.graph[self.root].operands[1],
        );
        let ty = &self.graph[table].ty;
        let (dtype, entries, depth) = (ty.dtype, ty.shape[0].bound, ty.shape[1].bound);
        let lanes = vec![rows_of(self.graph, table, 0, [(entries, 1)])];
        let matrix = Operand::Constant(Recipe::Packed(Matrix {
            dtype,
            columns: entries,
            depth,
            lanes,
        }));
        let rows = extent(&self.graph[indices].ty.shape);
        let body = Body::Lookup(Lookup {
            rows,
            entries,
            depth,
            layout: dtype.into(),
        });
        self.anchor(body, vec![(matrix, dtype), operand(self.graph, indices)])
    }

    fn attention(&self, settings: Attention) -> Task {
        let (graph, operands) = (self.graph, &self.graph[self.root].operands);
        let [queries, keys, _, table] =
            std::array::from_fn(|index| &graph[operands[index]].ty.shape);
        let node = &graph[self.root];
        let (named, types) = (graph.attention(node).zip(cache_types(graph, node)))
            .expect("other attention is expanded");
        let cache = |index: usize| {
            let (cache, scales) = named.caches()[index];
            let size = |value: Value| graph[value].ty.shape[3].bound;
            let position = |scales| operands.iter().rposition(|&operand| operand == scales);
            Cache {
                size: scales.map_or(size(cache), |scales| size(scales) * CacheType::BLOCK),
                ty: types.0[index],
                scales: scales.and_then(position).map(|position| position + 1),
                strides: self.strides[&graph.state_of(cache).unwrap_or(cache)],
            }
        };
        let body = Body::Attention(AttentionKernel {
            tokens: extent(&queries[..1]),
            sequences: extent(&table[..1]),
            table_width: table[1].bound,
            pages: keys[0].bound,
            page: keys[1].bound,
            heads: queries[1].bound,
            kv_heads: keys[2].bound,
            keys: cache(0),
            values: cache(1),
            settings,
            sinks: named.sinks.is_some(),
        });
        let operands = operands.iter().map(|&value| operand(graph, value));
        let mut task = self.anchor(body, operands.collect());
        // The result comes before the optional operands.
        task.operands[6..].rotate_right(1);
        task.kernel.arguments[6..].rotate_right(1);
        task
    }

    /// A task with no expressions, which reads these operands and writes the root.
    fn anchor(&self, body: Body, mut operands: Vec<(Operand, DType)>) -> Task {
        let read = operands.len();
        operands.push(operand(self.graph, self.root));
        let arguments = operands
            .iter()
            .enumerate()
            .map(|(slot, &(_, dtype))| Argument {
                dtype,
                written: slot == read,
            });
        let kernel = Kernel {
            arguments: arguments.collect(),
            exprs: Exprs::default(),
            body,
        };
        Task {
            kernel,
            operands: operands.into_iter().map(|(operand, _)| operand).collect(),
        }
    }
}

/// A matmul's input, with the factors that are constant along a row taken out.
fn prologue(writer: &mut Writer<'_>, input: Value) -> Result<Prologue, Obstacle> {
    let shape = &writer.graph[input].ty.shape;
    let (rows, depth) = shape.split_at(shape.len() - 1);
    let index = [writer.counted(ROW, rows), writer.counted(COLUMN, depth)].concat();
    let index = writer.unpadded(&index, shape);
    let mut pending = vec![writer.element(input, &index)?];
    let exprs = &mut writer.exprs;
    let mut products = [None, None];
    // The bound keeps a chain of squares from unfolding into all of its factors.
    let mut unfolded = 0..4;
    while let Some(factor) = pending.pop() {
        let varies = exprs.reads_column(factor);
        match &exprs[factor] {
            Expr::Apply(Function::Mul, operands) if varies && unfolded.next().is_some() => {
                pending.extend(operands)
            }
            _ => {
                let product = &mut products[usize::from(varies)];
                *product = Some(product.map_or(factor, |so_far| {
                    exprs.add(Expr::Apply(Function::Mul, vec![factor, so_far]))
                }));
            }
        }
    }
    let [scale, value] =
        products.map(|product| product.unwrap_or_else(|| exprs.add(Expr::Float(Number(1.0)))));
    Ok(Prologue {
        reductions: std::mem::take(&mut writer.reductions),
        value,
        scale,
    })
}

/// The rows of weights that an epilogue's lanes read, if they are evenly spaced and none repeats.
fn matrix(writer: &Writer<'_>, columns: &[Dim]) -> Result<Matrix, Obstacle> {
    let (graph, exprs) = (writer.graph, &writer.exprs);
    let weight = |matmul: Value| graph[matmul].operands[1];
    let chosen = |matmul: Value| graph[matmul].operands.get(2);
    let (first, first_chosen) = (
        &graph[weight(writer.lanes[0].0)].ty,
        chosen(writer.lanes[0].0),
    );
    let experts = |ty: &Type| count(&ty.shape[..ty.shape.len() - 2]);
    let whole = first_chosen.is_none()
        || (count(columns) * writer.lanes.len()).is_multiple_of(Experts::UNIT);
    let lane = |(position, &(matmul, column)): (usize, &(Value, ExprId))| {
        let (terms, start) = exprs.linear(column);
        let mut digits: Vec<(usize, usize)> = columns.iter().map(|dim| (dim.bound, 0)).collect();
        for (term, stride) in terms {
            match exprs[term] {
                Expr::Variable { id, .. } if id >= FIRST_AXIS => {
                    digits[id - FIRST_AXIS].1 = stride as usize
                }
                _ => return Err(Obstacle::Unfit(matmul)),
            }
        }
        let ty = &graph[weight(matmul)].ty;
        let taken = count(columns) * writer.lanes.iter().filter(|lane| lane.0 == matmul).count();
        let rows = ty.shape[ty.shape.len() - 2].bound;
        let alike =
            (ty.dtype, experts(ty), chosen(matmul)) == (first.dtype, experts(first), first_chosen);
        if position >= MAX_LANES || !alike || !whole || taken > rows {
            return Err(Obstacle::Unfit(matmul));
        }
        let digits = digits.into_iter().rev().chain([(experts(ty), rows)]);
        let found = rows_of(graph, weight(matmul), start as usize, digits);
        // Panels that a kernel has written are read as they are.
        let packed = |matmul| matches!(graph[weight(matmul)].op, Op::Weight { .. });
        let as_written = position == 0 && found.digits == [(found.count, 1)];
        let fits = as_written || (packed(matmul) && packed(writer.lanes[0].0));
        fits.then_some(found).ok_or(Obstacle::Unfit(matmul))
    };
    let lanes = writer
        .lanes
        .iter()
        .enumerate()
        .map(lane)
        .collect::<Result<_, _>>()?;
    Ok(Matrix {
        dtype: first.dtype,
        columns: experts(first) * count(columns),
        depth: first.shape[first.shape.len() - 1].bound,
        lanes,
    })
}

/// Rows in their simplest spelling, so that a lookup and a tied matmul share one matrix.
fn rows_of(
    graph: &Graph,
    weight: Value,
    start: usize,
    given: impl IntoIterator<Item = (usize, usize)>,
) -> Rows {
    let mut digits: Vec<(usize, usize)> = Vec::new();
    for (length, stride) in given.into_iter().filter(|&(length, _)| length > 1) {
        match digits.last_mut() {
            Some(last) if last.0 * last.1 == stride => last.0 *= length,
            _ => digits.push((length, stride)),
        }
    }
    let node = &graph[weight];
    Rows {
        weight: node.op.name().unwrap_or_default().into(),
        count: count(&node.ty.shape[..node.ty.shape.len() - 1]),
        start,
        digits,
        kept: None,
    }
}
