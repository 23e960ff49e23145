//! The graph and its verifier.

use std::collections::{HashMap, HashSet};
use std::ops::Index;

use crate::infer::infer;
use crate::{AttentionOperands, Op, Recurrence, Symbol, Type};

/// The result of a node, named by the node's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// One op applied to earlier values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub operands: Vec<Value>,
    /// What it gives.
    pub ty: Type,
}

/// A computation in SSA form. Make one with a [`Builder`](crate::Builder), or parse its text form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    /// The lengths that vary between runs.
    pub symbols: Vec<Symbol>,
    /// The nodes, each after its operands.
    pub nodes: Vec<Node>,
    /// The named results.
    pub outputs: Vec<(String, Value)>,
    /// Whether a GPU's matrix cores may take its `f32` matrices, which they round to 11 bits as they
    /// read them. The weights are kept as they are.
    pub rounds: bool,
}

/// A graph that breaks a rule, or an input that does not match it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {reason}")]
pub struct GraphError {
    /// A line of text, a line of source code, or a node.
    pub place: String,
    /// What is wrong.
    pub reason: String,
}

impl GraphError {
    pub(crate) fn new(place: impl ToString, reason: impl ToString) -> Self {
        GraphError {
            place: place.to_string(),
            reason: reason.to_string(),
        }
    }
}

/// A weight that a [`Weights`] cannot supply.
#[derive(Clone, Debug, thiserror::Error)]
pub enum WeightError {
    /// There is no tensor of this name.
    #[error("the weight `{0}` is missing")]
    Missing(String),
    /// The tensor's size is not that of its type in the graph.
    #[error("the weight `{name}` has {found} bytes, but its type needs {expected}")]
    #[allow(missing_docs, reason = "the message explains the fields")]
    Size {
        name: String,
        found: usize,
        expected: usize,
    },
}

/// The data behind a graph's weights.
pub trait Weights: Sync {
    /// A weight's elements, row-major and little-endian, in the type that the graph declares.
    fn get(&self, name: &str) -> Option<&[u8]>;

    /// Says that a weight has been read, so that its pages need not stay in memory.
    fn release(&self, _name: &str) {}

    /// [`get`](Self::get), with the size checked against `ty`.
    fn typed(&self, name: &str, ty: &Type) -> Result<&[u8], WeightError> {
        let bytes = self
            .get(name)
            .ok_or_else(|| WeightError::Missing(name.into()))?;
        let (found, expected) = (bytes.len(), ty.bytes());
        if found != expected {
            return Err(WeightError::Size {
                name: name.into(),
                found,
                expected,
            });
        }
        Ok(bytes)
    }
}

impl Weights for HashMap<String, Vec<u8>> {
    fn get(&self, name: &str) -> Option<&[u8]> {
        HashMap::get(self, name).map(Vec::as_slice)
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

impl Graph {
    /// Itself without nodes and outputs.
    pub fn emptied(&self) -> Graph {
        Graph {
            symbols: self.symbols.clone(),
            nodes: Vec::new(),
            outputs: Vec::new(),
            rounds: self.rounds,
        }
    }

    /// Every node with its value, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> {
        self.nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (Value(index), node))
    }

    /// The `State` node that `value` is a version of, if any.
    pub fn state_of(&self, mut value: Value) -> Option<Value> {
        while self[value].op == Op::Scatter {
            value = self[value].operands[0];
        }
        matches!(self[value].op, Op::State { .. }).then_some(value)
    }

    /// The sizes of `node`, if it is a recurrence with the operands that it needs.
    pub fn recurrence(&self, node: &Node) -> Option<Recurrence> {
        let Op::Recurrence { rule } = node.op else {
            return None;
        };
        let types = Vec::from_iter(node.operands.iter().map(|&operand| &self[operand].ty));
        Recurrence::new(rule, &types).ok()
    }

    /// The operands of `node`, if it is attention.
    pub fn attention(&self, node: &Node) -> Option<AttentionOperands<Value>> {
        let operands = matches!(node.op, Op::Attention(_)).then_some(&node.operands)?;
        AttentionOperands::new(operands, |operand| self[operand].ty.dtype)
    }

    /// The type of `op` on `operands`, or a reason that spells out their types.
    pub(crate) fn infer(
        &self,
        op: &Op,
        operands: &[Value],
        declared: Option<&Type>,
    ) -> Result<Type, String> {
        let types: Vec<&Type> = operands.iter().map(|&operand| &self[operand].ty).collect();
        infer(op, &types, declared).map_err(|reason| {
            let describe = |&operand: &Value| {
                let node = &self[operand];
                let ty = node.ty.spelled(&self.symbols);
                node.op
                    .name()
                    .map_or(ty.clone(), |name| format!("`{name}` {ty}"))
            };
            let operands: Vec<String> = operands.iter().map(describe).collect();
            let result = declared.map(|ty| format!(" as {}", ty.spelled(&self.symbols)));
            format!(
                "{op}({}){}: {reason}",
                operands.join(", "),
                result.unwrap_or_default()
            )
        })
    }

    /// Checks every rule of the IR: order, types, names, and the use of state.
    pub fn verify(&self) -> Result<(), GraphError> {
        let mut verifier = Verifier::default();
        for (value, _) in self.iter() {
            let located = |reason| GraphError::new(format!("%{}", value.0), reason);
            verifier.node(self, value).map_err(located)?;
        }
        for (name, value) in &self.outputs {
            let located = |reason| GraphError::new(format!("output `{name}`"), reason);
            verifier.output(self, name, *value).map_err(located)?;
        }
        Ok(())
    }
}

/// Checks a graph one node at a time, so that the parser can name the line.
#[derive(Default)]
pub(crate) struct Verifier {
    names: HashSet<String>,
    output_names: HashSet<String>,
    /// Versions of a state that a scatter has replaced.
    replaced: HashSet<Value>,
    /// The states of recurrences.
    taken: HashSet<Value>,
    /// The value that each view looks at.
    viewed: HashMap<Value, Value>,
}

impl Verifier {
    pub(crate) fn node(&mut self, graph: &Graph, value: Value) -> Result<(), String> {
        let Node { op, operands, ty } = &graph[value];
        for &operand in operands {
            self.read(operand, value.0)?;
        }
        for dim in &ty.shape {
            let bound = dim
                .symbol
                .map(|symbol| graph.symbols.get(symbol).map(|s| s.bound));
            if bound.is_some_and(|bound| bound != Some(dim.bound)) {
                return Err("an axis has a symbol of another graph".into());
            }
        }
        let inferred = graph.infer(op, operands, Some(ty))?;
        if inferred != *ty {
            let [inferred, ty] = [&inferred, ty].map(|ty| ty.spelled(&graph.symbols));
            return Err(format!("{op} gives {inferred}, not {ty}"));
        }
        if let Some(name) = op.name().filter(|&name| !self.names.insert(name.into())) {
            return Err(format!("the name `{name}` is used twice"));
        }
        if op.is_view() {
            self.viewed.insert(value, self.source(operands[0]));
        } else if *op == Op::Scatter {
            if !matches!(graph[operands[0]].op, Op::State { .. } | Op::Scatter) {
                return Err("scatter writes to a state only".into());
            }
            self.replaced.insert(operands[0]);
        } else if let Op::Recurrence { .. } = op {
            let (state, nodes) = (operands[0], &graph.nodes[..=value.0]);
            let reads = nodes[state.0..].iter().flat_map(|node| &node.operands);
            let reads = reads.chain(graph.outputs.iter().map(|(_, value)| value));
            let alone = reads.filter(|&&read| read == state).count() == 1;
            if !(alone && matches!(graph[state].op, Op::State { .. })) {
                return Err("a recurrence needs a state of its own".into());
            }
            self.taken.insert(state);
        }
        Ok(())
    }

    pub(crate) fn output(&mut self, graph: &Graph, name: &str, value: Value) -> Result<(), String> {
        self.read(value, graph.nodes.len())?;
        let ty = &graph[value].ty;
        if !ty.has_fixed_rows() {
            return Err("an output may vary in its first axis only".into());
        }
        if ty.dtype.block() > 1 {
            return Err("an output cannot be quantized; cast it".into());
        }
        if !self.output_names.insert(name.into()) {
            return Err(format!("the name `{name}` is used twice"));
        }
        Ok(())
    }

    fn source(&self, value: Value) -> Value {
        self.viewed.get(&value).copied().unwrap_or(value)
    }

    fn read(&self, value: Value, defined: usize) -> Result<(), String> {
        if value.0 >= defined {
            return Err(format!("%{} is read before it is defined", value.0));
        }
        if self.taken.contains(&value) {
            return Err("reads the state of a recurrence".into());
        }
        if self.replaced.contains(&self.source(value)) {
            return Err("reads a version of a state that a scatter has replaced".into());
        }
        Ok(())
    }
}
