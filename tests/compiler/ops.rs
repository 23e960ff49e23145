//! Every op, on awkward shapes and types, and on strided and broadcast operands.

use tensorkiln_ir::{
    Activation, DType, Derived, Dim, Function, Interpolation, Number, Op, Pairing, Reducer, Tensor,
    Type, Window,
};

use crate::case::{Case, input};
use crate::harness::{check, full};

/// Applies an op to two tensors `[rows, 3, width]`.
type Apply = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

/// Families of ops, each of which is one graph.
pub const FAMILIES: &[(&str, &[(&str, Apply)])] = &[
    (
        "arithmetic",
        &[
            ("add", |x, y| x + y),
            ("sub", |x, y| x - y),
            ("mul", |x, y| x * y),
            ("div", |x, y| x / (y.abs() + 0.1)),
            ("scale", |x, _| x * 0.3 - 2.0),
            ("square", |x, _| x.apply(Derived::Square)),
            ("clamp", |x, _| {
                x.apply(Derived::Clamp {
                    min: Number(-0.5),
                    max: Number(1.0),
                })
            }),
            ("min", |x, y| x.map(Function::Min, &[y])),
            ("max", |x, y| x.map(Function::Max, &[y])),
        ],
    ),
    (
        "comparisons",
        &[
            ("less", |x, y| floor(x).map(Function::Less, &[floor(y)])),
            ("less_equal", |x, y| {
                floor(x).map(Function::LessEqual, &[floor(y)])
            }),
            ("equal", |x, y| floor(x).map(Function::Equal, &[floor(y)])),
            // The side that is not taken is NaN.
            ("select", |x, y| {
                x.map(Function::Less, &[x.scalar(0.01)]).select(y, x.log())
            }),
        ],
    ),
    (
        "functions",
        &[
            ("abs", |x, _| x.abs()),
            ("floor", |x, _| floor(x * 3.0)),
            ("sqrt", |x, _| x.abs().sqrt()),
            ("exp", |x, _| (x * 20.0).exp()),
            ("log", |x, _| ((x * 20.0).exp() + 1e-20).log()),
            ("sin", |x, _| (x * 1000.0).sin()),
            ("cos", |x, y| (x * y).cos()),
        ],
    ),
    // The factors reach both the curved part and the ends, where exp overflows.
    (
        "activations",
        &[
            ("sigmoid", |x, y| spread(x, y).sigmoid()),
            ("silu", |x, y| spread(x, y).silu()),
            ("tanh", |x, y| spread(x, y).tanh()),
            ("gelu", |x, y| spread(x, y).gelu()),
            ("gelu_tanh", |x, y| spread(x, y).gelu_tanh()),
            ("gelu_quick", |x, y| spread(x, y).apply(Derived::GeluQuick)),
            ("softplus", |x, y| spread(x, y).apply(Derived::Softplus)),
            ("relu", |x, _| x.relu()),
            ("leaky_relu", |x, _| {
                x.apply(Derived::LeakyRelu { slope: Number(0.1) })
            }),
            ("gated", |x, y| {
                x.concat(y, 2).apply(Derived::Gated {
                    activation: Activation::Silu,
                })
            }),
        ],
    ),
    (
        "integers",
        &[
            ("i32 add, sub, mul", |x, y| {
                (integers(x) * 40_000.0 - 7.0) * (integers(y) * 50_001.0) + 1.0
            }),
            ("i32 div", |x, y| integers(x) / integers(y)),
            ("i32 min, max", |x, y| {
                integers(x)
                    .map(Function::Min, &[integers(y)])
                    .map(Function::Max, &[integers(x).scalar(-3.0)])
            }),
            ("i32 comparisons", |x, y| {
                integers(x).map(Function::LessEqual, &[integers(y)])
            }),
            ("iota", |x, _| {
                integers(x)
                    + x.builder().iota(x.width())
                    + x.builder().iota(x.dim(0)).reshape_last(0, &[1, 1])
            }),
        ],
    ),
    (
        "casts",
        &[
            ("cast to f16", |x, _| x.cast(DType::F16)),
            ("cast to bf16", |x, _| x.cast(DType::BF16)),
            ("cast to i32", |x, _| {
                (x * 4e9)
                    .cast(DType::I32)
                    .map(Function::Less, &[integers(x)])
            }),
            ("cast from i32", |x, _| integers(x).cast(DType::F32)),
            ("cast and back", |x, y| {
                x.cast(DType::F16) + y.cast(DType::BF16)
            }),
        ],
    ),
    (
        "views",
        &[
            ("reshape", |x, _| x.join_heads()),
            ("permute", |x, _| x.permute(&[0, 2, 1]).join_heads()),
            ("slice", |x, _| {
                let slice = Op::Slice {
                    axis: 1,
                    start: 0,
                    step: 2,
                };
                let ty = Type::new(DType::F32, [x.dim(0), 2.into(), x.width()]);
                x.builder().apply(slice, &[x], Some(ty)).slice(1, 1, 1)
            }),
            ("broadcast", |x, _| {
                x.unsqueeze(2)
                    .broadcast([x.dim(0), x.dim(1), 2.into(), x.width()])
            }),
            ("concat", |x, y| {
                x.concat(y.exp(), 2)
                    .concat(y.concat(x, 2).slice(1, 1, 2), 1)
            }),
            ("pad", |x, _| {
                x.apply(Derived::Pad {
                    axis: 2,
                    before: 2,
                    after: 5,
                })
            }),
            ("repeat", |x, _| {
                x.apply(Derived::Repeat { axis: 1, times: 2 })
            }),
            ("accumulate", |x, y| {
                let op = Derived::Accumulate {
                    start: vec![0, 1, 0],
                };
                x.builder().apply(op.into(), &[x, y.slice(1, 2, 1)], None)
            }),
        ],
    ),
    (
        "rows",
        &[
            ("gather", |x, y| {
                x.permute(&[1, 0, 2])
                    .gather(x.builder().iota(5) - 1.0)
                    .permute(&[1, 0, 2])
                    + y.slice(1, 0, 1)
            }),
            ("gather by data", |x, y| {
                x.gather(integers(y).slice(2, 0, 1).join_heads())
            }),
            ("scatter", |x, y| {
                let builder = x.builder();
                let ty = Type::new(DType::F16, [2 * x.dim(0).bound + 1, 3, x.width().bound]);
                let state = builder.state(&format!("state {}", x.value().0), ty);
                let even = builder.iota(x.dim(0)) * 2.0;
                // Each run adds to what earlier runs left.
                let sums = state.gather(even) + x;
                state
                    .scatter(even, sums)
                    .scatter(even + 1.0, y)
                    .cast(DType::F32)
            }),
        ],
    ),
    (
        "reductions",
        &[
            ("sum", |x, _| x.reduce(Reducer::Sum)),
            ("sum over rows", |x, _| {
                x.permute(&[1, 2, 0]).reduce(Reducer::Sum)
            }),
            ("largest", |x, _| (x - 9.0).reduce(Reducer::Max)),
            ("mean", |x, _| x.apply(Derived::Mean)),
            ("cumulative_sum", |x, _| x.apply(Derived::CumulativeSum)),
        ],
    ),
    // Whole numbers tie often.
    (
        "orders",
        &[
            ("argmax", |x, _| floor(x).argmax()),
            ("argsort", |x, _| {
                floor(narrow(x, 70) * 4.0).apply(Derived::Argsort)
            }),
            ("top_k", |x, _| {
                floor(narrow(x, 300) * 4.0).apply(Derived::TopK {
                    k: x.width().bound.min(5),
                })
            }),
        ],
    ),
    (
        "images",
        &[
            ("im2col", |x, _| {
                narrow(x, 70).apply(Derived::Im2col(Window::new(&[3], 2, 1)))
            }),
            ("im2row", |x, _| {
                narrow(x, 70).apply(Derived::Im2row(Window::new(&[3], 2, 1)))
            }),
            ("convolve", |x, _| {
                convolve(narrow(x, 70), &[5, 3, 3], Window::new(&[3], 1, 1))
            }),
            ("convolve, 2-D", |x, _| {
                convolve(
                    narrow(x, 70).unsqueeze(1),
                    &[4, 1, 2, 3],
                    Window::new(&[2, 3], 2, 1),
                )
            }),
            ("convolve, depthwise", |x, _| {
                convolve(narrow(x, 70), &[3, 1, 4], Window::new(&[4], 1, 3))
            }),
            ("max_pool", |x, _| {
                narrow(x, 70).apply(Derived::MaxPool(Window::new(&[3, 3], 2, 1)))
            }),
            ("average_pool", |x, _| {
                narrow(x, 70).apply(Derived::AveragePool(Window::new(&[2], 2, 1)))
            }),
            ("upscale", |x, _| {
                x.apply(Derived::Upscale {
                    size: vec![4, 9],
                    mode: Interpolation::Cubic,
                })
            }),
            ("timestep_embedding", |x, _| {
                narrow(x * 300.0, 2).apply(Derived::TimestepEmbedding {
                    size: 11,
                    max_period: Number(1e4),
                })
            }),
        ],
    ),
    (
        "norms",
        &[
            ("rms_norm", |x, y| x.rms_norm(0.5) * y.rms_norm(1e-6)),
            ("layer_norm", |x, _| (x + 2.0).layer_norm(1e-3)),
            ("l2_norm", |x, _| {
                x.apply(Derived::L2Norm {
                    epsilon: Number(0.5),
                })
            }),
            ("group_norm", |x, y| {
                x.concat(y, 1).apply(Derived::GroupNorm {
                    groups: 2,
                    epsilon: Number(0.1),
                })
            }),
        ],
    ),
    (
        "masks",
        &[
            ("causal_mask", |x, _| {
                x.apply(Derived::CausalMask { past: 1 })
            }),
            ("alibi", |x, _| {
                x.unsqueeze(2)
                    .apply(Derived::Alibi {
                        max_bias: Number(8.0),
                        past: 5,
                    })
                    .softmax()
            }),
            ("softmax", |x, _| (x * 40.0).softmax()),
            // Narrow rows are often masked entirely.
            ("softmax, masked", |x, y| {
                let visible = y.map(Function::Less, &[y.scalar(0.0)]);
                visible.select(x, x.scalar(f64::NEG_INFINITY)).softmax()
            }),
        ],
    ),
    (
        "products",
        &[
            ("matmul, batched", |x, y| x.matmul(y.slice(1, 1, 2))),
            ("rope", |x, y| rope(Pairing::Adjacent, x.concat(y, 2), y)),
            ("rope, NeoX and partial", |x, y| {
                rope(Pairing::Halves, x.concat(y, 2).concat(x, 2), y)
            }),
        ],
    ),
];

fn floor(x: Tensor<'_>) -> Tensor<'_> {
    x.map(Function::Floor, &[])
}

fn integers(x: Tensor<'_>) -> Tensor<'_> {
    (x * 8.0).cast(DType::I32)
}

/// Cuts the rows short, for ops whose work grows much faster than their input.
fn narrow(x: Tensor<'_>, most: usize) -> Tensor<'_> {
    x.slice(2, 0, x.width().bound.min(most))
}

fn convolve<'g>(x: Tensor<'g>, shape: &[usize], window: Window) -> Tensor<'g> {
    let ty = Type::new(DType::F16, shape.iter().copied());
    x.convolve(x.builder().weight(&format!("{shape:?}"), ty), window)
}

fn spread<'g>(x: Tensor<'g>, y: Tensor<'g>) -> Tensor<'g> {
    x * (y * 3.0).exp()
}

fn rope<'g>(pairing: Pairing, x: Tensor<'g>, angles: Tensor<'g>) -> Tensor<'g> {
    let angles = angles.slice(1, 0, 1).join_heads();
    x.rope(pairing, angles.cos(), angles.sin())
}

/// How the operands reach the op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operands {
    Dense,
    /// The first is transposed, and the second is broadcast along its middle axis.
    Strided,
}

/// The type, the width and the layout of the operands.
type Variant = (DType, usize, Operands);

pub const VARIANTS: [Variant; 6] = [
    (DType::F32, 67, Operands::Dense),
    (DType::F16, 3, Operands::Strided),
    (DType::BF16, 576, Operands::Dense),
    (DType::F32, 1, Operands::Dense),
    (DType::F32, 130, Operands::Strided),
    (DType::F32, 8200, Operands::Dense),
];

pub fn case(family: usize, (dtype, width, operands): Variant) -> Case {
    let (name, ops) = FAMILIES[family];
    let name = format!("ops/{name}/{dtype}-{width}-{operands:?}").to_lowercase();
    let bound = if width > 1000 { 3 } else { 11 };
    let case = Case::new(name, |builder| {
        let rows = builder.symbol("rows", bound);
        let input = |name, shape: [usize; 2]| input(builder, name, dtype, rows, &shape);
        let (x, y) = match operands {
            Operands::Dense => (input("x", [3, width]), input("y", [3, width])),
            Operands::Strided => {
                let x = input("x", [width, 3]).permute(&[0, 2, 1]);
                (x, input("y", [1, width]).broadcast(x.shape()))
            }
        };
        for (name, apply) in ops {
            builder.output(name, apply(x, y));
        }
    });
    let buckets = if full() { &[1, bound][..] } else { &[bound] };
    case.rows(buckets, &[bound - 1, 0, 1, bound])
}

#[test]
fn every_op() {
    let mut cases = Vec::new();
    for family in 0..FAMILIES.len() {
        for (index, variant) in VARIANTS.into_iter().enumerate() {
            // The first, and one of the others in turn.
            if full() || index == 0 || index == 1 + family % (VARIANTS.len() - 1) {
                cases.push(case(family, variant));
            }
        }
    }
    check(cases);
}

#[test]
fn long_rows_and_many_rows() {
    let long = Case::new("ops/long-row", |builder| {
        let x = input(builder, "x", DType::F32, 2, &[151_936]);
        builder.output("argmax", x.argmax());
        builder.output("softmax", x.softmax());
    });
    // More rows than a dispatch may have workgroups along one axis.
    let many = Case::new("ops/many-rows", |builder| {
        let x = input(
            builder,
            "x",
            DType::F32,
            builder.symbol("rows", 70_001),
            &[2],
        );
        builder.output("y", x.rms_norm(1e-5));
    });
    // Longer than what is sorted by comparing all pairs.
    let sorted = Case::new("ops/sorted-row", |builder| {
        let x = input(builder, "x", DType::F32, builder.symbol("rows", 2), &[259]);
        builder.output("order", floor(x * 20.0).apply(Derived::Argsort));
    });
    let top = [40, 600].map(|width| {
        let case = Case::new(format!("ops/top-of-{width}"), |builder| {
            let x = input(
                builder,
                "x",
                DType::F32,
                builder.symbol("rows", 2),
                &[width],
            );
            builder.output("top", x.apply(Derived::TopK { k: 30 }));
        });
        // Half are NaN, and many of the others tie.
        case.input("x", |_, x| x.iter_mut().for_each(|x| *x = x.sqrt().round()))
    });
    check([long, many, sorted].into_iter().chain(top));
}

#[test]
fn products_of_computed_tensors() {
    let case = |dtype: DType, batch: &[usize], columns: usize| {
        Case::new(
            format!("ops/product/{dtype}-{batch:?}x{columns}"),
            |builder| {
                let tensor = |name, rows: Dim, dtype| {
                    let batch = batch.iter().map(|&length| length.into());
                    builder.input(name, Type::new(dtype, batch.chain([rows, 19.into()])))
                };
                let rows = builder.symbol("rows", 21);
                let x = tensor(
                    "x",
                    if batch.is_empty() { rows } else { 17.into() },
                    DType::F32,
                );
                let w = tensor("w", columns.into(), dtype);
                let (y, last) = (x.matmul(w * 0.5), batch.len() + 1);
                builder.output("softmax", y.softmax());
                builder.output("gated", x.matmul(w).silu() * x.matmul(-w));
                builder.output("half", x.sin().matmul(w).slice(last, 3, columns / 2));
                builder.output("square", w.matmul(w) + 1.0);
            },
        )
        .rows(&[21], &[21, 2])
    };
    check([
        case(DType::F32, &[], 64),
        case(DType::F16, &[3], 70),
        case(DType::F32, &[2, 3], 128),
    ]);
}
