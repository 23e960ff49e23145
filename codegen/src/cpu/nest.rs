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
use tensorkiln_ir::{Body, COLUMN, Cpu, Expr, ExprId, Kernel, ROW, Reducer, Reduction, Store};

use super::math::Math;
use super::softmax::{self, Softmax};
use super::values::{Values, WIDTH};

/// What a function does for each row.
#[derive(Default)]
struct Work<'k> {
    reductions: &'k [Reduction],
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
    let mut works = Vec::new();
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
            works.push(Work {
                reductions: &matmul.prologue.reductions,
                columns: matmul.depth,
                staged: vec![matmul.prologue.value, matmul.prologue.scale],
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
        body(kernel, work, Math::new(&mut builder, cpu));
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
    let stored = work.stores.iter().flat_map(|s| [s.index, s.value]);
    let roots: Vec<ExprId> = stored.chain(work.staged.iter().copied()).collect();
    let in_threes = in_threes(kernel, work);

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
        values.hoist(&roots);
        let rows = values.math.ins().isub(row, top);
        let skipped = values.math.times(rows, 4 * TILE as i64);
        let tile = values.math.ins().iadd(tile, skipped);
        let mask = values.math.index(-(WIDTH as i64));
        let whole = match work.columns % WIDTH {
            0 => right,
            _ => values.math.ins().band(right, mask),
        };
        let loops = [
            (in_threes, [left, right], 3),
            (!in_threes && work.columns >= WIDTH, [left, whole], WIDTH),
            (
                !in_threes && !work.columns.is_multiple_of(WIDTH),
                [whole, right],
                1,
            ),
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
        Vec::new()
    });
    values.math.ins().return_(&[]);
}

/// Whether a prologue gathers threes, such as the colours of pixels. A vector then holds just one of
/// them, so that it has one address. Its last lane is written over by the next.
fn in_threes(kernel: &Kernel, work: &Work<'_>) -> bool {
    let exprs = &kernel.exprs;
    let third = |expr: &Expr| match *expr {
        Expr::Remainder(of, 3) => matches!(exprs[of], Expr::Variable { id: COLUMN, .. }),
        _ => false,
    };
    matches!(kernel.body, Body::MatMul(_))
        && work.columns <= panels::STRETCH
        && work.columns.is_multiple_of(3)
        && work.staged.iter().any(|&id| exprs.reads(id, third))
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
                let terms = [zero, values.math.index(length as i64)];
                let identity = values.math.float(by.identity() as f32);
                let total = repeat(values, terms, 1, &[identity], |values, column, total| {
                    values.enter(column, width, None);
                    let value = values.vector(value);
                    vec![combine(&mut values.math, by, total[0], value)]
                });
                values.reduced.extend(total);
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
