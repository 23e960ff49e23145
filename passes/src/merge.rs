//! Joins independent kernels into one dispatch: matmuls of one input, and loop nests.

use tensorkiln_ir::{Body, DType, Expr, ExprId, Kernel, Layout, MatMul, Slot};

use crate::task::{Hazards, Task};

/// The most matrices or nests in one kernel.
const MAX_PARTS: usize = 4;
/// How many earlier kernels of its level a kernel tries to join.
const CANDIDATES: usize = 8;

pub(crate) fn merge(tasks: Vec<Task>) -> Vec<Task> {
    let mut hazards = Hazards::default();
    let mut levels: Vec<Vec<Task>> = Vec::new();
    for task in tasks {
        let level = hazards.level(task.values());
        levels.resize_with(levels.len().max(level + 1), Vec::new);
        let mut candidates = levels[level].iter_mut().rev().take(CANDIDATES);
        if !candidates.any(|known| joined(known, &task).map(|both| *known = both).is_some()) {
            levels[level].push(task);
        }
    }
    levels.concat()
}

/// The type of a matmul's weights, unless they are codes. The fastest tiers take one or the other, so
/// a router in `f32` would slow down the quantized matrices beside it.
fn floats(matmul: &MatMul) -> Option<DType> {
    match matmul.parts[0].layout {
        Layout::Float(dtype) => Some(dtype),
        Layout::Codes(_) => None,
    }
}

fn joined(first: &Task, second: &Task) -> Option<Task> {
    if !matches!(
        (&first.kernel.body, &second.kernel.body),
        (Body::Loops(_), Body::Loops(_)) | (Body::MatMul(_), Body::MatMul(_))
    ) {
        return None;
    }
    let Task {
        mut kernel,
        mut operands,
    } = first.clone();
    let slots = second
        .operands
        .iter()
        .zip(&second.kernel.arguments)
        .map(|(operand, &argument)| {
            operands
                .iter()
                .position(|known| known == operand)
                .unwrap_or_else(|| {
                    operands.push(operand.clone());
                    kernel.arguments.push(argument);
                    operands.len() - 1
                })
        });
    let slots: Vec<Slot> = slots.collect();
    let mut body = second.kernel.body.clone();
    let mut import = |id: &mut ExprId| {
        *id = kernel
            .exprs
            .import(&second.kernel.exprs, *id, &mut |exprs, mut expr| {
                if let Expr::Load { slot, .. } = &mut expr {
                    *slot = slots[*slot];
                }
                exprs.add(expr)
            });
    };
    let (reductions, stores): (Vec<_>, Vec<_>) = match &mut body {
        Body::Loops(nests) => nests
            .iter_mut()
            .map(|nest| (&mut nest.reductions, &mut nest.stores))
            .unzip(),
        Body::MatMul(matmul) => {
            matmul
                .experts
                .iter_mut()
                .for_each(|experts| experts.chosen = slots[experts.chosen]);
            [&mut matmul.prologue.value, &mut matmul.prologue.scale]
                .into_iter()
                .for_each(&mut import);
            matmul
                .parts
                .iter_mut()
                .for_each(|part| part.weights = slots[part.weights]);
            (
                vec![&mut matmul.prologue.reductions],
                matmul
                    .parts
                    .iter_mut()
                    .map(|part| &mut part.stores)
                    .collect(),
            )
        }
        _ => return None,
    };
    reductions
        .into_iter()
        .flatten()
        .for_each(|reduction| import(&mut reduction.value));
    for store in stores.into_iter().flatten() {
        store.slot = slots[store.slot];
        [&mut store.index, &mut store.value]
            .into_iter()
            .for_each(&mut import);
    }
    let parts = match (&mut kernel.body, body) {
        (Body::Loops(nests), Body::Loops(more)) => {
            nests.extend(more);
            nests.len()
        }
        (Body::MatMul(a), Body::MatMul(b))
            if (a.rows, a.depth, &a.prologue, a.experts, floats(a))
                == (b.rows, b.depth, &b.prologue, b.experts, floats(&b)) =>
        {
            a.parts.extend(b.parts);
            a.parts.len()
        }
        _ => return None,
    };
    (parts <= MAX_PARTS && operands.len() <= Kernel::MAX_ARGUMENTS)
        .then_some(Task { kernel, operands })
}
