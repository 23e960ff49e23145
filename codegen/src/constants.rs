//! Makes the bytes of a plan's constants from their recipes.

use rayon::prelude::*;
use tensorkiln_ir::{Constant, DType, Number, Recipe, Rows, Target, Type, WeightError, Weights};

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
        Recipe::Blended(matrix, blends) => {
            let Rows { weight, count, .. } = &matrix.lanes[0];
            let shape = [count / blends.len(), blends[0].len() * matrix.depth];
            let stored = weights.typed(weight, &Type::new(DType::F32, shape))?;
            let experts = blend(stored, blends, matrix.depth);
            let row = |column, lane: usize| {
                let start = matrix.lanes[lane].row(column) * matrix.depth;
                bytemuck::cast_slice(&experts[start..][..matrix.depth])
            };
            crate::backend(target, constant.device).pack(matrix, &row, bytes);
            weights.release(weight);
        }
    }
    Ok(())
}

/// The experts of [`Recipe::Blended`], with rows of `depth`. Each weight is rounded once.
fn blend(stored: &[u8], blends: &[Vec<Number>], depth: usize) -> Vec<f32> {
    let expert = |factors: &Vec<Number>| {
        let rows = stored.as_chunks().0.chunks(factors.len() * depth);
        Vec::from_iter(rows.flat_map(|row| {
            let mut sums = vec![0.0; depth];
            for (piece, factor) in row.chunks(depth).zip(factors) {
                for (sum, &weight) in sums.iter_mut().zip(piece) {
                    *sum += factor.0 * f64::from(f32::from_le_bytes(weight));
                }
            }
            sums.into_iter().map(|sum| sum as f32)
        }))
    };
    blends.par_iter().map(expert).collect::<Vec<_>>().concat()
}
