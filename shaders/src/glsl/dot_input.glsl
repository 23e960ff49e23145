// Prepares a row of a matmul's input for `dot.glsl`, in shared memory or in the workspace. Strips
// are interleaved, so that the four that a crew reads together are neighbours.
//
// A row has a record of VECTORS for each tile. As floats, that is 8 quads of 4 strips. As integers,
// it is 2 halves of 4 strips, and then each strip's summary: its scale, and the sums of its halves
// and of all of it. A workgroup's records of one tile are neighbours, so one address finds them all.

#define record_at(slot, tile) ((((slot) / GROUP_ROWS * TILES + (tile)) * GROUP_ROWS + (slot) % GROUP_ROWS) * VECTORS)

#if STAGED
#define put_floats(index, value) OutFloats4(advance(workspace, VALUES_AT)).at[index] = value
#define put_word(index, word, value) OutWords(advance(workspace, VALUES_AT)).at[4 * (index) + word] = value
#define put_scale(index, value) OutFloats(workspace).at[index] = value
#else
#define put_floats(index, value) inputs[index] = floatBitsToUint(value)
#define put_word(index, word, value) inputs[index][word] = value
#define put_scale(index, value) scales[index] = value
#endif

void put_quad(uint slot, uint quad, vec4 values) {
    uint own = record_at(slot, quad / 32) + quad / 8 % 4;
#if INTEGER
    vec4 sizes = abs(values);
    float scale = within(8, true, largest_of(sizes)) * (1.0 / 127.0);
    // Adding this leaves a float's nearest integer in its low bits, sooner than a conversion does.
    // It is taken off as an integer, since drivers reorder sums of floats even where they are `precise`.
    const float rounder = 12582912.0;
    ivec4 rounded = floatBitsToInt(fma(values, vec4(1.0 / max(scale, 1e-36)), vec4(rounder))) - floatBitsToInt(rounder);
    uvec4 bytes = uvec4(rounded) & 0xff;
    float sum = within(4, false, float(rounded.x + rounded.y + rounded.z + rounded.w)), other = swap(sum, 4);
    if (quad >= 32 * TILES) return;
    put_word(own + quad / 4 % 2 * 4, quad % 4, bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24);
    if (quad % 8 == 0) put_floats(own + 8, scale * vec4(1, sum, other, sum + other));
#else
    if (quad < 32 * TILES) put_floats(own + quad % 8 * 4, values);
#endif
}

// All threads must call it.
void prepare_row(int row, uint slot) {
    if (REDUCES_FIRST == 1) reduce_row(0, row, THREADS);
    const uint batch = min(ceiling(32 * TILES, THREADS), 4);
    for (uint start = 0; start < 32 * TILES; start += batch * THREADS) {
        vec4 values[4];
        [[unroll]] for (uint step = 0; step < 4; step++) if (step < batch) values[step] = input_quad(row, start + step * THREADS + THREAD);
        // Here its loads are in flight with those above.
        if (REDUCES_FIRST == 0 && start == 0) reduce_row(0, row, THREADS);
        [[unroll]] for (uint step = 0; step < 4; step++) if (step < batch) put_quad(slot, start + step * THREADS + THREAD, values[step]);
    }
    if (THREAD == 0) put_scale(slot, input_scale(row));
}
