//! The typing rule of each op.

use crate::{AttentionOperands, Builder, CacheType, DType, Dim, Function, Op, Recurrence, Type};

/// The most axes that a tensor may have.
const MAX_RANK: usize = 8;
/// Kernels index with 32 bits. Weights are addressed by rows, and may be larger.
pub(crate) const MAX_ELEMENTS: usize = i32::MAX as usize;
const MAX_WEIGHT_ELEMENTS: usize = 1 << 36;

macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !($condition) {
            return Err(format!($($reason)+));
        }
    };
}

/// The type of `op` on `operands`. `declared` supplies what the operands leave open.
pub(crate) fn infer(op: &Op, operands: &[&Type], declared: Option<&Type>) -> Result<Type, String> {
    let declared = || {
        let ty = declared.ok_or("needs a result type")?;
        check_size(ty, MAX_WEIGHT_ELEMENTS).map(|()| ty.clone())
    };
    let ty = match (op, operands) {
        (Op::Weight { .. }, []) => return weight(declared()?),
        (Op::Input { .. } | Op::State { .. } | Op::Constant { .. } | Op::Iota, []) => {
            source(op, declared()?)?
        }
        (Op::Permute { axes }, [x]) => {
            let mut sorted = axes.clone();
            sorted.sort_unstable();
            require!(
                sorted.into_iter().eq(0..x.shape.len()),
                "needs each axis exactly once"
            );
            Type::new(x.dtype.computed(), axes.iter().map(|&axis| x.shape[axis]))
        }
        (_, [x]) if op.is_view() => view(op, x, declared()?.shape)?,
        (Op::Cast, [x]) => {
            let dtype = declared()?.dtype;
            require!(dtype.block() == 1, "cannot quantize");
            Type {
                dtype,
                shape: x.shape.clone(),
            }
        }
        (Op::Map(function), _) if operands.len() == function.arity() => map(*function, operands)?,
        (Op::Concat { axis }, [a, b]) => concat(*axis, a, b)?,
        (Op::Gather, [table, indices]) => {
            require!(indices.dtype == DType::I32, "needs i32 indices");
            require!(!table.shape.is_empty(), "needs a table with an axis");
            let shape = indices.shape.iter().chain(&table.shape[1..]).copied();
            Type::new(table.dtype.computed(), shape)
        }
        (Op::Scatter, [state, indices, rows]) => scatter(state, indices, rows)?,
        (Op::MatMul, [x, w]) => matmul(x, w)?,
        (Op::MatMul, [x, w, chosen]) => {
            require!(w.shape.len() == 3, "needs experts [count, n, k]");
            let ty = matmul(x, &Type::new(w.dtype, w.shape[1..].to_vec()))?;
            let rows = Type::new(DType::I32, x.shape[..x.shape.len() - 1].to_vec());
            require!(**chosen == rows, "needs an i32 expert for each row");
            ty
        }
        (Op::Sigmoid | Op::Silu | Op::Tanh | Op::Gelu | Op::GeluTanh, [x]) => float(x)?,
        (Op::RmsNorm { .. } | Op::LayerNorm { .. }, [x]) => {
            require!(
                last_axis(x)?.symbol.is_none(),
                "needs a last axis of fixed length"
            );
            float(x)?
        }
        (Op::Softmax, [x]) => last_axis(x).and(float(x))?,
        (Op::Reduce { .. }, [x]) => with_last_axis(x, DType::F32, Some(1.into()))?,
        (Op::Argmax, [x]) => {
            require!(
                last_axis(x)?.bound <= 1 << 24,
                "takes at most 2^24 elements a row"
            );
            with_last_axis(x, DType::I32, None)?
        }
        (Op::Rope { .. }, [x, cos, sin]) => rope(x, cos, sin)?,
        (Op::Attention(settings), _)
            if let Some(operands) = AttentionOperands::new(operands, |ty| ty.dtype) =>
        {
            require!(settings.window != Some(0), "needs a window of at least 1");
            let [queries, _, _, table, sequences, last] = operands.usual;
            let [keys, values] = operands.caches().map(dequantized);
            let ty = attention(queries, [&keys?, &values?], table, [sequences, last])?;
            if let Some(sinks) = operands.sinks {
                require!(
                    float(sinks)?.shape == ty.shape[1..2],
                    "needs a sink for each head"
                );
            }
            ty
        }
        (&Op::Recurrence { rule }, _) => {
            Recurrence::new(rule, operands).and_then(|_| float(operands[3]))?
        }
        (Op::Derived(derived), _) => Builder::default().type_of(derived, operands)?,
        _ => return Err(format!("does not take {} operands", operands.len())),
    };
    check_size(&ty, MAX_ELEMENTS).map(|()| ty)
}

fn check_size(ty: &Type, limit: usize) -> Result<(), String> {
    require!(ty.shape.len() <= MAX_RANK, "has more than {MAX_RANK} axes");
    let count = ty
        .shape
        .iter()
        .try_fold(1usize, |count, dim| count.checked_mul(dim.bound));
    require!(count != Some(0), "has an axis of length 0");
    require!(
        count.is_some_and(|count| count <= limit),
        "has more than {limit} elements"
    );
    Ok(())
}

fn fixed(dims: &[Dim]) -> bool {
    dims.iter().all(|dim| dim.symbol.is_none())
}

fn float(x: &Type) -> Result<Type, String> {
    require!(x.dtype != DType::I32, "needs floats");
    Ok(Type {
        dtype: DType::F32,
        shape: x.shape.clone(),
    })
}

fn last_axis(x: &Type) -> Result<Dim, String> {
    x.shape
        .last()
        .copied()
        .ok_or_else(|| "needs at least one axis".into())
}

fn with_last_axis(x: &Type, dtype: DType, last: Option<Dim>) -> Result<Type, String> {
    last_axis(x).and(float(x))?;
    Ok(Type::new(
        dtype,
        x.shape[..x.shape.len() - 1].iter().copied().chain(last),
    ))
}

fn weight(ty: Type) -> Result<Type, String> {
    require!(fixed(&ty.shape), "needs a fixed shape");
    let (width, block) = (ty.shape.last().map_or(1, |dim| dim.bound), ty.dtype.block());
    require!(
        width % block == 0,
        "needs rows of whole {} blocks of {block}",
        ty.dtype
    );
    Ok(ty)
}

fn source(op: &Op, ty: Type) -> Result<Type, String> {
    require!(ty.dtype.block() == 1, "cannot be quantized");
    match op {
        Op::Input { .. } => {
            require!(ty.has_fixed_rows(), "may vary in its first axis only");
        }
        Op::Constant { values } => {
            require!(ty.dtype == ty.dtype.computed(), "is f32 or i32");
            let filled = values.len() == ty.count() && fixed(&ty.shape);
            require!(
                filled || values.len() == 1,
                "needs 1 or {} values",
                ty.count()
            );
        }
        Op::Iota => require!(
            ty.dtype == DType::I32 && ty.shape.len() == 1,
            "is i32 with one axis"
        ),
        _ => require!(fixed(&ty.shape), "needs a fixed shape"),
    }
    Ok(ty)
}

fn view(op: &Op, x: &Type, shape: Vec<Dim>) -> Result<Type, String> {
    let result = Type {
        dtype: x.dtype.computed(),
        shape,
    };
    match *op {
        Op::Reshape => {
            let outline = |ty: &Type| {
                let runs = ty.shape.split(|dim| dim.symbol.is_some());
                let counts: Vec<usize> = runs
                    .map(|run| run.iter().map(|d| d.bound).product())
                    .collect();
                (
                    counts,
                    ty.shape
                        .iter()
                        .filter_map(|dim| dim.symbol)
                        .collect::<Vec<_>>(),
                )
            };
            require!(
                outline(x) == outline(&result),
                "must keep the elements and symbolic axes"
            );
        }
        Op::Slice { axis, start, step } => {
            require!(
                axis < x.shape.len().min(result.shape.len()),
                "has no axis {axis}"
            );
            let (from, to) = (x.shape[axis], result.shape[axis]);
            require!(from.symbol.is_none(), "cannot cut a symbolic axis");
            let last = step.saturating_mul(to.bound - 1).saturating_add(start);
            require!(step > 0 && last < from.bound, "reaches outside axis {axis}");
            let mut expected = x.shape.clone();
            expected[axis] = to;
            require!(expected == result.shape, "changes axis {axis} only");
        }
        _ => {
            let mut pairs = x.shape.iter().rev().zip(result.shape.iter().rev());
            let repeats = pairs.all(|(from, to)| from == to || *from == 1.into());
            require!(
                repeats && x.shape.len() <= result.shape.len(),
                "shapes do not broadcast"
            );
        }
    }
    Ok(result)
}

fn map(function: Function, operands: &[&Type]) -> Result<Type, String> {
    let shape = operands[0].shape.clone();
    require!(
        operands.iter().all(|x| x.shape == shape),
        "needs operands of one shape"
    );
    let data = match (function, operands) {
        (_, [x]) => return float(x),
        (Function::Select, [condition, data @ ..]) => {
            require!(condition.dtype == DType::I32, "needs an i32 condition");
            data
        }
        _ => operands,
    };
    let dtype = data[0].dtype.computed();
    require!(
        dtype == data[1].dtype.computed(),
        "mixes integers and floats; cast one"
    );
    Ok(Type {
        dtype: if function.compares() {
            DType::I32
        } else {
            dtype
        },
        shape,
    })
}

fn concat(axis: usize, a: &Type, b: &Type) -> Result<Type, String> {
    require!(
        axis < a.shape.len().min(b.shape.len()),
        "has no axis {axis}"
    );
    require!(
        fixed(&[a.shape[axis], b.shape[axis]]),
        "cannot join along a symbolic axis"
    );
    let joined = |x: &Type| {
        let mut ty = Type::new(x.dtype.computed(), x.shape.clone());
        ty.shape[axis] = (a.shape[axis].bound + b.shape[axis].bound).into();
        ty
    };
    require!(
        joined(a) == joined(b),
        "needs operands that differ in axis {axis} only"
    );
    Ok(joined(a))
}

fn scatter(state: &Type, indices: &Type, rows: &Type) -> Result<Type, String> {
    require!(
        indices.dtype == DType::I32 && indices.shape.len() == 1,
        "needs i32 indices [n]"
    );
    require!(
        rows.shape.first() == indices.shape.first(),
        "needs a row for each index"
    );
    let fits = rows.shape.len() <= state.shape.len() && state.shape.ends_with(&rows.shape[1..]);
    require!(fits, "needs rows shaped like the state's last axes");
    require!(
        rows.dtype.computed() == state.dtype.computed(),
        "mixes integers and floats"
    );
    Ok(state.clone())
}

fn matmul(x: &Type, w: &Type) -> Result<Type, String> {
    float(w)?;
    let [batch @ .., columns, depth] = &w.shape[..] else {
        return Err("needs a second operand with two axes or more".into());
    };
    require!(
        last_axis(x)? == *depth,
        "needs operands whose last axes are equal"
    );
    let batched = x.shape.len() == w.shape.len() && x.shape.starts_with(batch);
    require!(batch.is_empty() || batched, "needs equal batch axes");
    with_last_axis(x, DType::F32, Some(*columns))
}

fn rope(x: &Type, cos: &Type, sin: &Type) -> Result<Type, String> {
    let ([tokens, _, size], [rows, pairs]) = (&x.shape[..], &cos.shape[..]) else {
        return Err("needs x [tokens, heads, size] and angles [tokens, pairs]".into());
    };
    require!(
        float(cos)? == float(sin)? && tokens == rows,
        "needs a cosine and a sine per token"
    );
    require!(
        fixed(&x.shape[1..]) && fixed(&[*pairs]),
        "needs heads of a fixed shape"
    );
    require!(
        2 * pairs.bound <= size.bound,
        "has more angles than pairs in a head"
    );
    float(x)
}

fn dequantized((cache, scales): (&Type, Option<&Type>)) -> Result<Type, String> {
    let Some(scales) = scales else {
        return Ok(cache.clone());
    };
    require!(
        CacheType::of(cache, Some(scales)).is_some(),
        "needs an f16 scale for each 4 or 8 words of an i32 cache"
    );
    let size = last_axis(scales)?.bound * CacheType::BLOCK;
    with_last_axis(scales, DType::F32, Some(size.into()))
}

fn attention(
    queries: &Type,
    [keys, values]: [&Type; 2],
    table: &Type,
    per_token: [&Type; 2],
) -> Result<Type, String> {
    let (&[tokens, heads, size], [.., kv_heads, key_size], &[_, _, _, value_size]) =
        (&queries.shape[..], &keys.shape[..], &values.shape[..])
    else {
        return Err("needs queries with 3 axes, and keys and values with 4".into());
    };
    float(queries).and(float(keys)).and(float(values))?;
    require!(
        keys.shape.len() == 4 && keys.shape[..3] == values.shape[..3],
        "needs equal pages"
    );
    require!(
        fixed(&keys.shape) && fixed(&[heads, value_size]),
        "needs a cache of a fixed shape"
    );
    require!(size == *key_size, "needs queries and keys of one size");
    require!(
        heads.bound % kv_heads.bound == 0,
        "needs whole groups of heads"
    );
    let rows = table.shape.len() == 2 && fixed(&table.shape[1..]);
    require!(
        rows && table.dtype == DType::I32,
        "needs an i32 table [sequences, pages]"
    );
    let expected = Type::new(DType::I32, [tokens]);
    require!(
        per_token == [&expected; 2],
        "needs an i32 sequence and position per token"
    );
    Ok(Type::new(DType::F32, [tokens, heads, value_size]))
}
