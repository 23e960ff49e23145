// The start of a shader with cooperative matrices of M x N x K.

#extension GL_KHR_cooperative_matrix : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "common.glsl"

#define SUBGROUP_INDEX (THREAD / SUBGROUP)
#define LANE (THREAD % SUBGROUP)

#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

#if FRAGMENTS
// Operands from registers, as NVIDIA's `mma` spreads them. With g = lane / 4 and t = lane % 4, a
// thread holds columns 2t and 2t + 1 of rows g and g + 8 of the left operand and of the sums, then
// the same of the left operand's second half. Of the right operand, it holds those four of column g.

Left left_operand(uvec4 pairs) {
    // The driver numbers the elements row by row.
    Left operand;
    [[unroll]] for (uint next = 0; next < 8; next++) operand[next] = unpackFloat2x16(pairs.xzyw[next / 2])[next % 2];
    return operand;
}

Right right_operand(uvec2 pairs) {
    Right operand;
    [[unroll]] for (uint next = 0; next < 4; next++) operand[next] = unpackFloat2x16(pairs[next / 2])[next % 2];
    return operand;
}
#endif
