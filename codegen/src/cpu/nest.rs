//! A function's loops. Every function has the parameters `(arguments, lengths, tile, first row,
//! end row, first column, end column)`. The first column is a multiple of 16, and so is the end,
//! unless it is the last. In a nest that goes `by_rows`, the same holds for the rows.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F32X4, I64};
use cranelift_codegen::ir::{
    AbiParam, Function, InstBuilder, MemFlagsData, Signature, UserFuncName, Value,
};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use tensorkiln_ir::panels::{self, TILE};
use tensorkiln_ir::{Body, Cpu, Expr, ExprId, Kernel, Number, ROW, Reducer, Reduction, Store};

use super::digits;
use super::math::Math;
use super::softmax::{self, Softmax};
use super::values::{Values, WIDTH};

/// What a function does for each row.
#[derive(Default)]
struct Work<'k> {
    reductions: &'k [Reduction],
    /// The lengths of the loops between those over the rows and the columns: see [`digits`].
    digits: Vec<usize>,
    columns: usize,
    stores: &'k [Store],
    /// The lanes in an epilogue's tile.
    lanes: usize,
    /// The factors whose product a prologue writes to its tile, which is one row.
    staged: Vec<ExprId>,
    /// A softmax's weight, which is in the tile. Its two reductions are just before it.
    weight: Option<ExprId>,
    /// See [`panels::by_rows`].
    by_rows: bool,
}

/// The functions of `kernel`, in the order of its entries.
pub fn functions(kernel: &Kernel, cpu: &Cpu, isa: &dyn TargetIsa) -> Vec<Function> {
    let (mut works, mut extended) = (Vec::new(), kernel.clone());
    match &kernel.body {
        _ if let Some(Softmax {
            nest,
            score,
            weight,
        }) = softmax::find(kernel) =>
        {
            works.extend([
                Work {
                    columns: nest.columns,
                    staged: vec![score],
                    ..Work::default()
                },
                Work {
                    columns: nest.columns,
                    stores: &nest.stores,
                    weight: Some(weight),
                    ..Work::default()
                },
            ])
        }
        Body::Loops(nests) => works.extend(nests.iter().map(|nest| Work {
            reductions: &nest.reductions,
            columns: nest.columns,
            stores: &nest.stores,
            by_rows: panels::by_rows(nest),
            ..Work::default()
        })),
        Body::MatMul(matmul) => {
            let mut staged = vec![matmul.prologue.value, matmul.prologue.scale];
            staged.pop_if(|&mut scale| kernel.exprs[scale] == Expr::Float(Number(1.0)));
            let (digits, columns) = digits::split(&mut extended.exprs, &mut staged, matmul.depth);
            works.push(Work {
                reductions: &matmul.prologue.reductions,
                digits,
                columns,
                staged,
                ..Work::default()
            });
            works.extend(matmul.parts.iter().map(|part| Work {
                columns: part.columns,
                stores: &part.stores,
                lanes: part.lanes,
                ..Work::default()
            }));
        }
        Body::Lookup(_) | Body::Attention(_) | Body::Recurrence(_) => {}
    }
    let build = |(index, work)| {
        let mut signature = Signature::new(isa.default_call_conv());
        signature.params = vec![AbiParam::new(I64); 7];
        let mut function = Function::with_name_signature(UserFuncName::user(0, index), signature);
        let mut context = FunctionBuilderContext::new();
        let mut builder = FunctionBuilder::new(&mut function, &mut context);
        body(&extended, work, Math::new(&mut builder, cpu));
        builder.seal_all_blocks();
        builder.finalize(isa.frontend_config());
        function
    };
    (0..).zip(&works).map(build).collect()
}

fn body(kernel: &Kernel, work: &Work<'_>, math: Math<'_, '_>) {
    let entry = math.builder.create_block();
    math.builder.append_block_params_for_function_params(entry);
    math.builder.switch_to_block(entry);
    let [arguments, lengths, tile, top, bottom, left, right] =
        std::array::from_fn(|index| math.builder.block_params(entry)[index]);
    let mut values = Values::new(math, kernel, arguments, lengths, work.lanes);
    if work.by_rows {
        return by_rows(values, work, [top, bottom]);
    }
    repeat(&mut values, [top, bottom], 1, &[], |values, row, _| {
        values.row = row;
        for reduction in work.reductions {
            let result = reduce(values, reduction);
            values.reduced.push(result);
        }
        values.tiled = work.weight;
        for offset in [-8, -4].into_iter().filter(|_| work.weight.is_some()) {
            let result =
                values
                    .math
                    .ins()
                    .load(F32, MemFlagsData::new().with_notrap(), tile, offset);
            let result = values.math.ins().splat(F32X4, result);
            values.reduced.push(result);
        }
        let rows = values.math.ins().isub(row, top);
        let skipped = values.math.times(rows, 4 * TILE as i64);
        let tile = values.math.ins().iadd(tile, skipped);
        along_row(values, work, &work.digits, tile, [left, right]);
        Vec::new()
    });
    values.math.ins().return_(&[]);
}

/// The loops over the remaining `digits`, and within them those over the columns.
fn along_row(
    values: &mut Values<'_, '_>,
    work: &Work<'_>,
    digits: &[usize],
    tile: Value,
    [left, right]: [Value; 2],
) {
    let stored = work.stores.iter().flat_map(|s| [s.index, s.value]);
    values.hoist(&Vec::from_iter(stored.chain(work.staged.iter().copied())));
    if let [length, inner @ ..] = digits {
        let [zero, length, run] = [0, *length, work.columns].map(|n| values.math.index(n as i64));
        let bytes = 4 * work.columns * inner.iter().product::<usize>();
        repeat(values, [zero, length], 1, &[], |values, digit, _| {
            values.digits.push(digit);
            let skipped = values.math.times(digit, bytes as i64);
            let tile = values.math.ins().iadd(tile, skipped);
            along_row(values, work, inner, tile, [zero, run]);
            Vec::new()
        });
        return;
    }
    let (mask, rest) = (values.math.index(-(WIDTH as i64)), work.columns % WIDTH);
    let whole = match rest {
        0 => right,
        _ => values.math.ins().band(right, mask),
    };
    // The tile has room for the spare lanes of a last vector, but arguments do not.
    let last = if work.stores.is_empty() { rest } else { 1 };
    let loops = [
        (work.columns >= WIDTH, [left, whole], WIDTH),
        (rest > 0, [whole, right], last),
    ];
    for (_, range, width) in loops.into_iter().filter(|&(needed, ..)| needed) {
        repeat(values, range, width, &[], |values, column, _| {
            let offset = values.math.ins().isub(column, left);
            values.enter(column, width, Some([tile, offset]));
            let factors = Vec::from_iter(work.staged.iter().map(|&id| values.vector(id)));
            if let Some(product) = factors
                .into_iter()
                .reduce(|a, b| values.math.ins().fmul(a, b))
            {
                let offset = values.math.times(offset, 4);
                let address = values.math.ins().iadd(tile, offset);
                let flags = MemFlagsData::new().with_notrap();
                values.math.ins().store(flags, product, address, 0);
            }
            values.store(work.stores);
            Vec::new()
        });
    }
}

/// The loops of a nest of one column, with a row in each lane. Reductions go term by term.
fn by_rows(mut values: Values<'_, '_>, work: &Work<'_>, [top, bottom]: [Value; 2]) {
    values.along = ROW;
    let [zero, mask] = [0, -(WIDTH as i64)].map(|number| values.math.index(number));
    let whole = values.math.ins().band(bottom, mask);
    for (rows, width) in [([top, whole], WIDTH), ([whole, bottom], 1)] {
        repeat(&mut values, rows, width, &[], |values, row, _| {
            (values.row, values.reduced) = (row, Vec::new());
            for &Reduction { by, value, length } in work.reductions {
                let mut total = values.math.float(by.identity() as f32);
                for term in 0..length {
                    let column = values.math.index(term as i64);
                    values.enter(column, width, None);
                    let value = values.vector(value);
                    total = combine(&mut values.math, by, total, value);
                }
                values.reduced.push(total);
            }
            values.enter(zero, width, None);
            values.store(work.stores);
            Vec::new()
        });
    }
    values.math.ins().return_(&[]);
}

fn combine(math: &mut Math<'_, '_>, by: Reducer, total: Value, value: Value) -> Value {
    match by {
        Reducer::Sum => math.ins().fadd(total, value),
        Reducer::Max => math.at_least(total, value),
    }
}

/// Runs `body` for every `step`th index of a range, carrying vectors from turn to turn.
fn repeat(
    values: &mut Values<'_, '_>,
    [start, end]: [Value; 2],
    step: usize,
    initial: &[Value],
    body: impl FnOnce(&mut Values<'_, '_>, Value, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let builder = &mut *values.math.builder;
    let [inside, after] = [(); 2].map(|()| builder.create_block());
    let [given, left] = [inside, after].map(|block| {
        let types = [I64].into_iter().chain(initial.iter().map(|_| F32X4));
        let parameters = types.map(|ty| builder.append_block_param(block, ty));
        parameters.collect::<Vec<Value>>()
    });
    let branch = |builder: &mut FunctionBuilder<'_>, index: Value, carried: &[Value]| {
        let passed: Vec<_> = [&index]
            .into_iter()
            .chain(carried)
            .map(|&v| v.into())
            .collect();
        let more = builder.ins().icmp(IntCC::UnsignedLessThan, index, end);
        builder.ins().brif(more, inside, &passed, after, &passed);
    };
    branch(builder, start, initial);
    builder.switch_to_block(inside);
    let carried = body(values, given[0], &given[1..]);
    let next = values.math.plus(given[0], step as i64);
    branch(values.math.builder, next, &carried);
    values.math.builder.switch_to_block(after);
    left[1..].to_vec()
}

/// A reduction's result, in every lane. The order of its terms depends on its length alone.
fn reduce(values: &mut Values<'_, '_>, reduction: &Reduction) -> Value {
    let combine = |math: &mut Math<'_, '_>, total, value| combine(math, reduction.by, total, value);
    values.hoist(&[reduction.value]);
    let identity = values.math.float(reduction.by.identity() as f32);
    let (mut total, mut done) = (identity, 0);
    // Four totals side by side hide the latency of combining.
    for (width, totals) in [(WIDTH, 4), (WIDTH, 1), (1, 1)] {
        let step = width * totals;
        let end = reduction.length / step * step;
        if end == done {
            continue;
        }
        let range = [done, end].map(|bound| values.math.index(bound as i64));
        let initial = vec![identity; totals];
        let totals = repeat(values, range, step, &initial, |values, column, totals| {
            let add = |(offset, &total)| {
                let column = values.math.plus(column, offset);
                values.enter(column, width, None);
                let value = values.vector(reduction.value);
                combine(&mut values.math, total, value)
            };
            (0..).step_by(width).zip(totals).map(add).collect()
        });
        let math = &mut values.math;
        let lanes = totals[1..]
            .iter()
            .fold(totals[0], |a, &b| combine(math, a, b));
        for lane in 0..width as u8 {
            let lane = math.ins().extractlane(lanes, lane);
            let lane = math.ins().splat(F32X4, lane);
            total = combine(math, total, lane);
        }
        done = end;
    }
    total
}
