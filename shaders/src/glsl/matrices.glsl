// The start of a shader with cooperative matrices of M x N x K.

#extension GL_KHR_cooperative_matrix : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#ifdef BRAIN_MATRICES
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#define Operand bfloat16_t
#define operands_in(pair) uintBitsToBFloat16EXT(unpackUint2x16(pair))
#define pair_of(values) packUint2x16(bfloat16BitsToUintEXT(bf16vec2(values)))
#else
#define Operand float16_t
#define operands_in unpackFloat2x16
#define pair_of packHalf2x16
#endif
#include "common.glsl"

#define SUBGROUP_INDEX (THREAD / SUBGROUP)
#define LANE (THREAD % SUBGROUP)

#define Left coopmat<Operand, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<Operand, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

#if FRAGMENTS
// Operands from registers, as NVIDIA's `mma` spreads them. With g = lane / 4 and t = lane % 4, a
// thread holds columns 2t and 2t + 1 of rows g and g + 8 of the left operand and of the sums, then
// the same of the left operand's second half. Of the right operand, it holds those four of column g.

Left left_operand(uvec4 pairs) {
    // The driver numbers the elements row by row.
    Left operand;
    [[unroll]] for (uint next = 0; next < 8; next++) operand[next] = operands_in(pairs.xzyw[next / 2])[next % 2];
    return operand;
}

Right right_operand(uvec2 pairs) {
    Right operand;
    [[unroll]] for (uint next = 0; next < 4; next++) operand[next] = operands_in(pairs[next / 2])[next % 2];
    return operand;
}
#endif
