//! Linear recurrences: their rules, their types and their definition.

use serde::{Deserialize, Serialize};

use crate::{DType, Dim, Extent, Function, Type};

/// How a token changes the state `S [key size, value size]` of a head, and what it reads from it.
///
/// Each rule lists the operands that follow the values `v`. Queries `q` and keys `k` are
/// `[tokens, groups, key size]`, and a group serves neighbouring heads. Decays `d` are
/// `[tokens, heads, 1]`, or have a factor for each row of `S`. Strengths `s` are
/// `[tokens, heads, 1]`. Unless the rule says otherwise, the result is `qᵀS` after the change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// `(q, k, d, s)`: `S ← dS + s k vᵀ`. Mamba-2, and gated linear attention.
    Linear,
    /// `(q, k, d)`: `S ← dS + k vᵀ`, after the result is read. RWKV-6.
    Lagged,
    /// `(q, k, d, s)`: `S ← dS`, then `S ← S + s k (vᵀ - kᵀS)`. The gated delta net, and KDA.
    Delta,
    /// `(q, k, d, a, b)`, the last two `[tokens, heads, key size]`: `S ← dS + b aᵀS + k vᵀ`. RWKV-7.
    LowRank,
    /// `(q, k, steps, rates [heads, value size, key size])`, with a step for each value: each
    /// element of `S` becomes `exp(step * rate) * S + step * k * v`. Mamba.
    Selective,
    /// `(filters [heads, value size, key size])`: the rows of `S` are the latest values, oldest
    /// first, and the result is each column times its filter. A causal convolution.
    Convolution,
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// [`Op::Recurrence`](crate::Op::Recurrence), with its sizes. As a kernel, its arguments are that
/// op's operands and then the result. A backend chooses the order of a head's state in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Recurrence {
    /// What a token does.
    pub rule: Rule,
    /// How many tokens.
    pub tokens: Extent,
    /// How many sequences the state has room for.
    pub slots: usize,
    /// How many heads.
    pub heads: usize,
    /// How many heads the queries and the keys have.
    pub groups: usize,
    /// The rows of a head's state.
    pub key_size: usize,
    /// Its columns.
    pub value_size: usize,
    /// Whether each row has a decay of its own.
    pub decay_by_row: bool,
}

impl Recurrence {
    /// The most rows in a head's state.
    pub const MAX_KEY_SIZE: usize = 1 << 12;

    /// The sizes of a recurrence on operands of these types, or what is wrong with them.
    pub fn new(rule: Rule, operands: &[&Type]) -> Result<Self, String> {
        let [state, slots, _, _, rest @ ..] = operands else {
            return Err("needs a state, slots, positions and values".into());
        };
        let (&[count, heads, keys, values], &[tokens], DType::F32) =
            (&state.shape[..], &slots.shape[..], state.dtype)
        else {
            return Err("needs an f32 state with 4 axes, and a slot for each token".into());
        };
        if keys.bound > Self::MAX_KEY_SIZE {
            return Err(format!("takes keys of at most {}", Self::MAX_KEY_SIZE));
        }
        let axis = |operand: usize, axis: usize| rest.get(operand)?.shape.get(axis).copied();
        let divides = |groups: &Dim| groups.symbol.is_none() && heads.bound % groups.bound == 0;
        let groups = axis(0, 1).filter(divides).unwrap_or(heads);
        let decay_by_row = axis(2, 2) == Some(keys);

        let [by_value, by_key, by_head] = [values, keys, 1.into()].map(|n| [tokens, heads, n]);
        let (grouped, by_element) = ([tokens, groups, keys], [heads, values, keys]);
        let decays = if decay_by_row { by_key } else { by_head };
        let own = match rule {
            Rule::Linear | Rule::Delta => vec![grouped, grouped, decays, by_head],
            Rule::Lagged => vec![grouped, grouped, decays],
            Rule::LowRank => vec![grouped, grouped, decays, by_key, by_key],
            Rule::Selective => vec![grouped, grouped, by_value, by_element],
            Rule::Convolution => vec![by_element],
        };
        let mut expected = vec![Type::new(DType::I32, [tokens]); 2];
        let floats = [by_value].into_iter().chain(own);
        expected.extend(floats.map(|shape| Type::new(DType::F32, shape)));
        if operands.len() != 1 + expected.len() {
            return Err(format!("takes {} operands", 1 + expected.len()));
        }
        for (index, (found, ty)) in (1..).zip(operands[1..].iter().zip(&expected)) {
            if (found.dtype.computed(), &found.shape) != (ty.dtype, &ty.shape) {
                let (dtype, bounds) = (ty.dtype, ty.bounds());
                return Err(format!("needs {dtype}{bounds:?} as its operand {index}"));
            }
        }
        Ok(Recurrence {
            rule,
            tokens: Extent {
                symbol: tokens.symbol,
                factor: tokens.symbol.map_or(tokens.bound, |_| 1),
            },
            slots: count.bound,
            heads: heads.bound,
            groups: groups.bound,
            key_size: keys.bound,
            value_size: values.bound,
            decay_by_row,
        })
    }

    /// How many operands it has.
    pub fn operands(&self) -> usize {
        match self.rule {
            Rule::Convolution => 5,
            Rule::Lagged => 7,
            Rule::Linear | Rule::Delta | Rule::Selective => 8,
            Rule::LowRank => 9,
        }
    }

    /// The definition, in the arithmetic that `apply` does: changes `state` and gives the result.
    /// `floats` are the values and the rule's operands.
    pub fn evaluate<T: Copy + Default>(
        &self,
        state: &mut [T],
        [slots, positions]: [&[f64]; 2],
        floats: &[&[T]],
        apply: impl Fn(Function, T, T) -> T,
    ) -> Vec<T> {
        let (rows, columns) = (self.key_size, self.value_size);
        let add = |a, b| apply(Function::Add, a, b);
        let mul = |a, b| apply(Function::Mul, a, b);
        let dot = |a: &[T], b: &[T]| {
            let products = a.iter().zip(b).map(|(&a, &b)| mul(a, b));
            products.fold(T::default(), add)
        };
        let element = |index: usize| {
            let (own, column) = (index / columns, index % columns);
            let (token, head) = (own / self.heads, own % self.heads);
            let slot = (slots[token] as usize).min(self.slots - 1);
            let place = |row| ((slot * self.heads + head) * rows + row) * columns + column;
            let mut s = Vec::from_iter((0..rows).map(|row| state[place(row)]));
            if positions[token] == 0.0 {
                s.fill(T::default());
            }

            let vector = |operand: usize, at: usize| &floats[operand][at * rows..][..rows];
            let group = own / (self.heads / self.groups);
            let (q, k, v) = (|| vector(1, group), || vector(2, group), floats[0][index]);
            let decay = |s: &mut [T]| {
                for (row, s) in s.iter_mut().enumerate() {
                    let at = if self.decay_by_row {
                        own * rows + row
                    } else {
                        own
                    };
                    *s = mul(*s, floats[3][at]);
                }
            };
            let write = |s: &mut [T], keys: &[T], value: T| {
                for (s, &key) in s.iter_mut().zip(keys) {
                    *s = add(*s, mul(key, value));
                }
            };
            let result = match self.rule {
                Rule::Linear => {
                    decay(&mut s);
                    write(&mut s, k(), mul(floats[4][own], v));
                    dot(q(), &s)
                }
                Rule::Lagged => {
                    let result = dot(q(), &s);
                    decay(&mut s);
                    write(&mut s, k(), v);
                    result
                }
                Rule::Delta => {
                    decay(&mut s);
                    let error = apply(Function::Sub, v, dot(k(), &s));
                    write(&mut s, k(), mul(floats[4][own], error));
                    dot(q(), &s)
                }
                Rule::LowRank => {
                    let recalled = dot(vector(4, own), &s);
                    decay(&mut s);
                    write(&mut s, vector(5, own), recalled);
                    write(&mut s, k(), v);
                    dot(q(), &s)
                }
                Rule::Selective => {
                    let step = floats[3][index];
                    for (s, &rate) in s.iter_mut().zip(vector(4, head * columns + column)) {
                        *s = mul(*s, apply(Function::Exp, mul(step, rate), T::default()));
                    }
                    write(&mut s, k(), mul(step, v));
                    dot(q(), &s)
                }
                Rule::Convolution => {
                    s.remove(0);
                    s.push(v);
                    dot(vector(1, head * columns + column), &s)
                }
            };
            (0..rows).for_each(|row| state[place(row)] = s[row]);
            result
        };
        (0..floats[0].len()).map(element).collect()
    }
}
