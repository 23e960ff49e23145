//! Rounds the `f32` matrices of a graph that allows it, since matrix cores take only `f16`.

use tensorkiln_ir::{Body, DType, Recipe};

use crate::task::{Operand, Task};

/// `task`, before any merging, with its packed matrix in `f16` if that was in `f32`.
pub(crate) fn round(mut task: Task) -> Task {
    for (operand, argument) in task.operands.iter_mut().zip(&mut task.kernel.arguments) {
        if let Operand::Constant(Recipe::Packed(matrix)) = operand
            && matrix.dtype == DType::F32
        {
            (matrix.dtype, matrix.rounded, argument.dtype) = (DType::F16, true, DType::F16);
            match &mut task.kernel.body {
                Body::MatMul(matmul) => matmul.parts[0].layout = DType::F16.into(),
                // It may share its matrix with a matmul.
                Body::Lookup(lookup) => lookup.layout = DType::F16.into(),
                _ => unreachable!("no other kernel reads a packed matrix"),
            }
        }
    }
    task
}
