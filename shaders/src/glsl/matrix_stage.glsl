// Writes a matmul's input as f16, for cooperative matrices. Each row is divided by its largest
// value, so that nothing overflows, and the workspace starts with the factors that undo this.
//
// For `matrix_shared.glsl`, GROUP_ROWS rows are in the order tile, octet, row, strip. For
// `matrix_fragments.glsl` they are as the registers of 16x16 operands, where a thread holds two rows.
// A workgroup has TAKEN rows: one, or both of these.

#include "common.glsl"
#include "functions.glsl"
#include "input.glsl"

const uint QUADS = ceiling(32 * TILES, THREADS);

void main() {
    uint first = TAKEN == 2 ? GROUP / 8 * 16 + GROUP % 8 : GROUP;
    if (first >= SLOTS || row_at(first) < 0) return;
    vec4 values[TAKEN][QUADS];
    float largest[TAKEN];
    [[unroll]] for (uint next = 0; next < TAKEN; next++) {
        int row = some_row(first + 8 * next);
        if (REDUCES_FIRST == 1) reduce_row(0, row, THREADS);
        [[unroll]] for (uint step = 0; step < QUADS; step++) values[next][step] = input_quad(row, step * THREADS + THREAD);
    }
    [[unroll]] for (uint next = 0; next < TAKEN; next++) {
        int row = some_row(first + 8 * next);
        vec4 sizes = vec4(1e-30);
        [[unroll]] for (uint step = 0; step < QUADS; step++) sizes = max(sizes, abs(values[next][step]));
        if (REDUCES_FIRST == 0 || TAKEN > 1) reduce_row(0, row, THREADS);
        largest[next] = across(THREADS, true, largest_of(sizes)) / 1024.0;
        if (THREAD == 0) OutFloats(workspace).at[first + 8 * next] = largest[next] * input_scale(row);
    }

    uvec2 staged = advance(workspace, VALUES_AT);
    [[unroll]] for (uint step = 0; step < QUADS; step++) {
        uint quad = step * THREADS + THREAD;
        if (quad >= 32 * TILES) break;
        vec4 a = values[0][step] * (1.0 / largest[0]), b = values[TAKEN - 1][step] * (1.0 / largest[TAKEN - 1]);
        uvec4 pairs = uvec4(packHalf2x16(a.xz), packHalf2x16(b.xz), packHalf2x16(a.yw), packHalf2x16(b.yw));
        if (FRAGMENTS == 1) {
            uint operand = (first / 16 * TILES + quad / 32) * 8 + quad % 8, lane = first % 8 * 4 + quad / 8 % 4;
            uint at = 32 * operand + lane;
            if (TAKEN == 2) OutWords4(staged).at[at] = pairs;
            else [[unroll]] for (uint next = 0; next < 2; next++) OutWords(staged).at[4 * at + 2 * next + first / 8 % 2] = pairs[2 * next];
        } else {
            uint octet = (first / GROUP_ROWS * TILES + quad / 32) * 4 + quad % 8 / 2;
            OutWords2(staged).at[8 * (octet * GROUP_ROWS + first % GROUP_ROWS) + quad / 8 % 4 * 2 + quad % 2] = pairs.xz;
        }
    }
}
