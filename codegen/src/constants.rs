//! Makes the bytes of a plan's constants from their recipes.

use tensorkiln_ir::{Constant, DType, Recipe, Rows, Target, Type, WeightError, Weights};

/// Fills `bytes`, which are zeroed, aligned to 4 and as many as `constant` has.
pub fn fill(
    constant: &Constant,
    target: &Target,
    weights: &dyn Weights,
    bytes: &mut [u8],
) -> Result<(), WeightError> {
    match &constant.recipe {
        Recipe::Literal(dtype, values) => {
            for (element, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *element = match dtype {
                    DType::I32 => (value.0 as i32).to_le_bytes(),
                    _ => (value.0 as f32).to_le_bytes(),
                };
            }
        }
        Recipe::Decoded(name, ty) => {
            let (stored, bytes) = (weights.typed(name, ty)?, &mut bytes[..4 * ty.count()]);
            match ty.dtype {
                DType::I32 => bytes.copy_from_slice(stored),
                dtype => dtype.decode(stored, bytemuck::cast_slice_mut(bytes)),
            }
            weights.release(name);
        }
        Recipe::Packed(matrix) => {
            let stored = |rows: &Rows| {
                let ty = Type::new(matrix.dtype, [rows.count, matrix.depth]);
                weights.typed(&rows.weight, &ty)
            };
            let lanes: Vec<&[u8]> = matrix.lanes.iter().map(stored).collect::<Result<_, _>>()?;
            let length = matrix.dtype.bytes(matrix.depth);
            let row = |column, lane: usize| {
                &lanes[lane][matrix.lanes[lane].row(column) * length..][..length]
            };
            crate::backend(target, constant.device).pack(matrix, &row, bytes);
            for rows in &matrix.lanes {
                weights.release(&rows.weight);
            }
        }
    }
    Ok(())
}
