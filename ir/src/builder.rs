//! Builds graphs with methods and operators.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};
use std::panic::Location;

use crate::{
    Attention, DType, Derived, Dim, Function, Graph, GraphError, Node, Number, Op, Pairing,
    Reducer, Symbol, Type, Value, Window,
};

/// Collects a [`Graph`]. A mistake does not interrupt building: [`finish`](Self::finish) reports
/// the first one, with the line of source code that made it.
///
/// ```
/// use tensorkiln_ir::{Builder, DType, Type};
///
/// let builder = Builder::default();
/// let rows = builder.symbol("rows", 64);
/// let x = builder.input("x", Type::new(DType::F32, [rows, 16.into()]));
/// let w = builder.weight("w", Type::new(DType::F16, [8, 16]));
/// builder.output("y", (x.matmul(w) + 1.0).silu());
/// assert_eq!(builder.finish()?.outputs.len(), 1);
/// # Ok::<(), tensorkiln_ir::GraphError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    error: RefCell<Option<GraphError>>,
}

/// A value of the graph that a [`Builder`] is collecting. Operators broadcast as numpy's do.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'g> {
    builder: &'g Builder,
    value: Value,
}

impl Builder {
    /// A builder of another version of `graph`: it starts with all but its nodes and outputs.
    pub fn like(graph: &Graph) -> Self {
        let graph = RefCell::new(graph.emptied());
        Builder {
            graph,
            ..Builder::default()
        }
    }

    /// Declares a length that is chosen for each run, up to `bound`.
    pub fn symbol(&self, name: &str, bound: usize) -> Dim {
        let symbols = &mut self.graph.borrow_mut().symbols;
        symbols.push(Symbol {
            name: name.into(),
            bound,
        });
        Dim {
            bound,
            symbol: Some(symbols.len() - 1),
        }
    }

    /// Adds a node. `declared` is needed by ops whose operands leave their type open.
    #[track_caller]
    pub fn apply(&self, op: Op, operands: &[Tensor<'_>], declared: Option<Type>) -> Tensor<'_> {
        let operands: Vec<Value> = operands.iter().map(|tensor| tensor.value).collect();
        let inferred = self.graph.borrow().infer(&op, &operands, declared.as_ref());
        let node = match inferred {
            Ok(ty) => Node { op, operands, ty },
            Err(reason) => return self.fail(reason),
        };
        self.push(node)
    }

    fn push(&self, node: Node) -> Tensor<'_> {
        let nodes = &mut self.graph.borrow_mut().nodes;
        nodes.push(node);
        Tensor {
            builder: self,
            value: Value(nodes.len() - 1),
        }
    }

    /// The type that an op's definition gives for operands of these types.
    pub(crate) fn type_of(self, op: &Derived, operands: &[&Type]) -> Result<Type, String> {
        let operand = |&ty: &&Type| {
            self.push(Node {
                op: Op::Iota,
                operands: Vec::new(),
                ty: ty.clone(),
            })
        };
        let defined = op.define(&operands.iter().map(operand).collect::<Vec<_>>());
        match self.error.take() {
            Some(error) => Err(format!("in its definition, {}", error.reason)),
            None => defined.map(Tensor::ty),
        }
    }

    /// Records a mistake, and returns a stand-in with which building can go on.
    #[track_caller]
    pub fn fail(&self, reason: impl ToString) -> Tensor<'_> {
        let error = GraphError::new(Location::caller(), reason);
        self.error.borrow_mut().get_or_insert(error);
        self.push(Node {
            op: Op::Iota,
            operands: Vec::new(),
            ty: Type::new(DType::I32, [1]),
        })
    }

    /// A tensor that is given for each run.
    #[track_caller]
    pub fn input(&self, name: &str, ty: Type) -> Tensor<'_> {
        self.apply(Op::Input { name: name.into() }, &[], Some(ty))
    }

    /// A tensor that is given when the graph is compiled.
    #[track_caller]
    pub fn weight(&self, name: &str, ty: Type) -> Tensor<'_> {
        self.apply(Op::Weight { name: name.into() }, &[], Some(ty))
    }

    /// A tensor that is kept between runs, and changed by [`Tensor::scatter`].
    #[track_caller]
    pub fn state(&self, name: &str, ty: Type) -> Tensor<'_> {
        self.apply(Op::State { name: name.into() }, &[], Some(ty))
    }

    /// Literal elements in row-major order, or one that fills the tensor.
    #[track_caller]
    pub fn constant(&self, values: impl IntoIterator<Item = f64>, ty: Type) -> Tensor<'_> {
        let values = values.into_iter().map(Number).collect();
        self.apply(Op::Constant { values }, &[], Some(ty))
    }

    /// The integers from 0 to below `length`.
    #[track_caller]
    pub fn iota(&self, length: impl Into<Dim>) -> Tensor<'_> {
        self.apply(Op::Iota, &[], Some(Type::new(DType::I32, [length])))
    }

    /// Names a result.
    pub fn output(&self, name: &str, tensor: Tensor<'_>) {
        self.graph
            .borrow_mut()
            .outputs
            .push((name.into(), tensor.value));
    }

    /// The tensor of a value, if it has been added.
    pub fn tensor(&self, value: Value) -> Option<Tensor<'_>> {
        let builder = self;
        (value.0 < self.graph.borrow().nodes.len()).then_some(Tensor { builder, value })
    }

    /// Takes back the first mistake, for a caller that reports each at once.
    pub fn take_error(&self) -> Option<GraphError> {
        self.error.take()
    }

    /// The verified graph, or the first mistake.
    pub fn finish(self) -> Result<Graph, GraphError> {
        let graph = self.graph.into_inner();
        self.error
            .into_inner()
            .map_or_else(|| graph.verify(), Err)?;
        Ok(graph)
    }
}

impl<'g> Tensor<'g> {
    /// The builder that it belongs to.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// Its value in the graph.
    pub fn value(self) -> Value {
        self.value
    }

    /// Its type.
    pub fn ty(self) -> Type {
        self.builder.graph.borrow()[self.value].ty.clone()
    }

    /// Its axes.
    pub fn shape(self) -> Vec<Dim> {
        self.ty().shape
    }

    /// The length of an axis, or 1 if it has no such axis.
    pub fn dim(self, axis: usize) -> Dim {
        self.shape().get(axis).copied().unwrap_or(1.into())
    }

    /// The length of its last axis.
    pub fn width(self) -> Dim {
        self.shape().last().copied().unwrap_or(1.into())
    }

    /// A scalar that can be combined with this tensor.
    pub fn scalar(self, value: f64) -> Self {
        let dtype = self.ty().dtype.computed();
        self.builder.constant(
            [value],
            Type {
                dtype,
                shape: Vec::new(),
            },
        )
    }

    /// Applies an op that takes this tensor alone, such as [`Op::Gelu`].
    #[track_caller]
    pub fn apply(self, op: impl Into<Op>) -> Self {
        self.builder.apply(op.into(), &[self], None)
    }

    #[track_caller]
    fn view(self, op: Op, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        let ty = Type::new(self.ty().dtype, shape);
        if ty.shape == self.shape() && !matches!(op, Op::Slice { start: 1.., .. }) {
            return self;
        }
        self.builder.apply(op, &[self], Some(ty))
    }

    /// The same elements in a new shape.
    #[track_caller]
    pub fn reshape(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        self.view(Op::Reshape, shape)
    }

    /// Replaces the last `count` axes by `axes`.
    #[track_caller]
    pub fn reshape_last(self, count: usize, axes: &[usize]) -> Self {
        let shape = self.shape();
        let kept = shape[..shape.len().saturating_sub(count)].iter().copied();
        self.reshape(kept.chain(axes.iter().map(|&length| length.into())))
    }

    /// Splits the last axis into heads of `size` elements.
    #[track_caller]
    pub fn heads(self, size: usize) -> Self {
        self.reshape_last(1, &[self.width().bound / size.max(1), size])
    }

    /// Joins the last two axes.
    #[track_caller]
    pub fn join_heads(self) -> Self {
        self.reshape_last(
            2,
            &[self
                .shape()
                .iter()
                .rev()
                .take(2)
                .map(|dim| dim.bound)
                .product()],
        )
    }

    /// Inserts an axis of length 1 before `axis`.
    #[track_caller]
    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        shape.insert(axis.min(shape.len()), 1.into());
        self.reshape(shape)
    }

    /// Reorders the axes.
    #[track_caller]
    pub fn permute(self, axes: &[usize]) -> Self {
        self.apply(Op::Permute {
            axes: axes.to_vec(),
        })
    }

    /// `length` entries of an axis, from `start`.
    #[track_caller]
    pub fn slice(self, axis: usize, start: usize, length: impl Into<Dim>) -> Self {
        let mut shape = self.shape();
        let Some(dim) = shape.get_mut(axis) else {
            return self.builder.fail(format!("slice: there is no axis {axis}"));
        };
        *dim = length.into();
        self.view(
            Op::Slice {
                axis,
                start,
                step: 1,
            },
            shape,
        )
    }

    /// Repeats it to fill `shape`.
    #[track_caller]
    pub fn broadcast(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        self.view(Op::Broadcast, shape)
    }

    /// Converts its elements.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        self.builder.apply(
            Op::Cast,
            &[self],
            Some(Type {
                dtype,
                shape: self.shape(),
            }),
        )
    }

    /// Applies `function` to this tensor and `others`, broadcast to one shape.
    #[track_caller]
    pub fn map(self, function: Function, others: &[Self]) -> Self {
        let mut operands = [&[self], others].concat();
        if let Some(shape) = common_shape(&operands) {
            for operand in &mut operands {
                *operand = operand.broadcast(shape.clone());
            }
        }
        self.builder.apply(Op::Map(function), &operands, None)
    }

    /// The larger of each element and `limit`.
    #[track_caller]
    pub fn at_least(self, limit: f64) -> Self {
        self.map(Function::Max, &[self.scalar(limit)])
    }

    /// The smaller of each element and `limit`.
    #[track_caller]
    pub fn at_most(self, limit: f64) -> Self {
        self.map(Function::Min, &[self.scalar(limit)])
    }

    /// `yes` where this integer tensor is not 0, else `no`.
    #[track_caller]
    pub fn select(self, yes: Self, no: Self) -> Self {
        self.map(Function::Select, &[yes, no])
    }

    /// Combines the last axis, leaving it with length 1.
    #[track_caller]
    pub fn reduce(self, by: Reducer) -> Self {
        self.apply(Op::Reduce { by })
    }

    /// This tensor followed by `other` along an axis.
    #[track_caller]
    pub fn concat(self, other: Self, axis: usize) -> Self {
        self.builder
            .apply(Op::Concat { axis }, &[self, other], None)
    }

    /// The entries of its first axis that `indices` name.
    #[track_caller]
    pub fn gather(self, indices: Self) -> Self {
        self.builder.apply(Op::Gather, &[self, indices], None)
    }

    /// The next version of this state: see [`Op::Scatter`].
    #[track_caller]
    pub fn scatter(self, indices: Self, rows: Self) -> Self {
        self.builder
            .apply(Op::Scatter, &[self, indices, rows], None)
    }

    /// This tensor times the transpose of `weight`, as in a linear layer.
    #[track_caller]
    pub fn matmul(self, weight: Self) -> Self {
        self.builder.apply(Op::MatMul, &[self, weight], None)
    }

    /// Slides `filters` over this signal or image: see [`Derived::Convolve`].
    #[track_caller]
    pub fn convolve(self, filters: Self, window: Window) -> Self {
        let op = Derived::Convolve(window).into();
        self.builder.apply(op, &[self, filters], None)
    }

    /// Each row times the transpose of the entry of `experts` that `chosen` names for it. Rows are
    /// repeated to match `chosen`, so `[tokens, 1, k]` goes to all the experts of its token.
    #[track_caller]
    pub fn expert_matmul(self, experts: Self, chosen: Self) -> Self {
        let rows = self.broadcast(chosen.shape().into_iter().chain([self.width()]));
        self.builder
            .apply(Op::MatMul, &[rows, experts, chosen], None)
    }

    /// Divides by the root mean square of the last axis.
    #[track_caller]
    pub fn rms_norm(self, epsilon: f64) -> Self {
        self.apply(Op::RmsNorm {
            epsilon: Number(epsilon),
        })
    }

    /// Gives the last axis mean 0 and variance 1.
    #[track_caller]
    pub fn layer_norm(self, epsilon: f64) -> Self {
        self.apply(Op::LayerNorm {
            epsilon: Number(epsilon),
        })
    }

    /// Rotary position embedding: see [`Op::Rope`].
    #[track_caller]
    pub fn rope(self, pairing: Pairing, cos: Self, sin: Self) -> Self {
        self.builder
            .apply(Op::Rope { pairing }, &[self, cos, sin], None)
    }

    /// Attention with these queries. `rest` is the other operands of [`Op::Attention`].
    #[track_caller]
    pub fn attention(self, settings: Attention, rest: [Self; 5]) -> Self {
        self.builder.apply(
            Op::Attention(settings),
            &[&[self], &rest[..]].concat(),
            None,
        )
    }
}

/// The shape that all of `tensors` broadcast to, if there is one.
fn common_shape(tensors: &[Tensor<'_>]) -> Option<Vec<Dim>> {
    let mut reversed: Vec<Dim> = Vec::new();
    for tensor in tensors {
        for (axis, dim) in tensor.shape().into_iter().rev().enumerate() {
            match reversed.get_mut(axis) {
                None => reversed.push(dim),
                Some(common) if *common == 1.into() => *common = dim,
                Some(common) if *common != dim && dim != 1.into() => return None,
                Some(_) => {}
            }
        }
    }
    reversed.reverse();
    Some(reversed)
}

macro_rules! methods {
    ($($name:ident => $op:expr),* $(,)?) => {
        impl Tensor<'_> {$(
            #[doc = concat!("Applies `", stringify!($op), "`.")]
            #[track_caller]
            pub fn $name(self) -> Self {
                self.apply($op)
            }
        )*}
    };
}

methods! {
    abs => Op::Map(Function::Abs),
    sqrt => Op::Map(Function::Sqrt),
    exp => Op::Map(Function::Exp),
    log => Op::Map(Function::Log),
    sin => Op::Map(Function::Sin),
    cos => Op::Map(Function::Cos),
    relu => Derived::Relu,
    sigmoid => Op::Sigmoid,
    silu => Op::Silu,
    tanh => Op::Tanh,
    gelu => Op::Gelu,
    gelu_tanh => Op::GeluTanh,
    softmax => Op::Softmax,
    argmax => Op::Argmax,
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Tensor<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.map(Function::$trait, &[other])
            }
        }

        impl $trait<f64> for Tensor<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: f64) -> Self {
                self.$method(self.scalar(other))
            }
        }

        impl<'g> $trait<Tensor<'g>> for f64 {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: Tensor<'g>) -> Tensor<'g> {
                other.scalar(self).$method(other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self * -1.0
    }
}
