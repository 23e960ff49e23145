// Rows of packed weights, a strip for each thread.

#include "common.glsl"
#include "weights.glsl"

void main() {
    prepare_levels();
    barrier();
    const uint strips = ceiling(DEPTH, 32);
    uint row = (GROUP * THREADS + THREAD) / strips, place = (GROUP * THREADS + THREAD) % strips;
    if (row >= ROWS) return;
    uint entry = uint(clamp(Ints(arguments[1]).at[row], 0, int(ENTRIES) - 1));
    uint lane = entry % 8 * 4 + place % 4;
    choose_matrix(0, 0);
    Strip strip = strip_at(0, entry / 8, place / 4, lane);
    [[unroll]] for (uint quad = 0; quad < 8; quad++) {
        vec4 values = decoded(0, strip, lane, quad);
        uint column = 32 * place + 4 * quad;
        if (DEPTH % 4 == 0) {
            if (column < DEPTH) OutFloats4(arguments[2]).at[(row * DEPTH + column) / 4] = values;
        } else {
            [[unroll]] for (uint next = 0; next < 4; next++) {
                if (column + next < DEPTH) OutFloats(arguments[2]).at[row * DEPTH + column + next] = values[next];
            }
        }
    }
}
