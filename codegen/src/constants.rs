//! Makes the bytes of a plan's constants from their recipes.

use std::borrow::Cow;

use half::f16;
use rayon::prelude::*;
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
                let dtype = if matrix.rounded {
                    DType::F32
                } else {
                    matrix.dtype
                };
                let ty = Type::new(dtype, [rows.count, matrix.depth]);
                let bytes = weights.typed(&rows.weight, &ty)?;
                match matrix.rounded {
                    true => rounded(&rows.weight, bytes).map(Cow::Owned),
                    false => Ok(Cow::Borrowed(bytes)),
                }
            };
            let lanes: Vec<_> = matrix.lanes.iter().map(stored).collect::<Result<_, _>>()?;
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

/// The `f32` elements of the weight `name`, as `f16`.
fn rounded(name: &str, bytes: &[u8]) -> Result<Vec<u8>, WeightError> {
    let mut halves = vec![[0; 2]; bytes.len() / 4];
    let pairs = halves.par_iter_mut().zip(bytes.as_chunks().0);
    let fits = pairs.all(|(to, &from)| {
        let value = f32::from_le_bytes(from);
        let half = f16::from_f32(value);
        *to = half.to_le_bytes();
        half.is_finite() == value.is_finite()
    });
    let range = || WeightError::Range(name.into());
    fits.then(|| halves.into_flattened()).ok_or_else(range)
}
