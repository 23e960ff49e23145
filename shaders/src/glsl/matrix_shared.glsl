// The products of `matrix.glsl` on any device: weights are decoded into shared memory, a tile of
// the depth at a time, while the next are being loaded.

const uint BANDS_EACH = ceiling(GROUP_WIDTH / 8, THREADS / 32), TILE_STRIDE = 128 / 8 + 1;

void multiply(const uint part) {
    clear();
    uint lane = THREAD % 32;
    Strip strips[BANDS_EACH];
    [[unroll]] for (uint next = 0; next < BANDS_EACH; next++) {
        strips[next] = strip_at(part, first_band + next * THREADS / 32 + THREAD / 32, FIRST_TILE, lane);
    }
    for (uint tile = FIRST_TILE; tile < END_TILE; tile++) {
        barrier();
        [[unroll]] for (uint next = 0; next < BANDS_EACH; next++) {
            uint band = next * THREADS / 32 + THREAD / 32;
            if (band >= GROUP_WIDTH / 8) break;
            [[unroll]] for (uint pair = 0; pair < 4; pair++) {
                vec4 a = amplified(part, strips[next], lane, 2 * pair), b = amplified(part, strips[next], lane, 2 * pair + 1);
                pool[(band * 8 + lane / 4) * TILE_STRIDE + lane % 4 * 4 + pair] =
                    uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw));
            }
            strips[next] = strip_at(part, first_band + band, min(tile + 1, TILES - 1), lane);
        }
        barrier();
        for (uint step = 0; step < 128 / K / SPLIT; step++) {
            uint depth = (step * SPLIT + SLICE) * K / 8;
            Left left[HIGH];
            [[unroll]] for (uint high = 0; high < HIGH; high++) {
                uint row = first_slot + (SUBGROUP_DOWN * HIGH + high) * M;
                Words4 staged = Words4(advance(workspace, VALUES_AT));
                coopMatLoad(left[high], staged.at, 16 * (row * TILES + tile) + depth, 16 * TILES, gl_CooperativeMatrixLayoutRowMajor);
            }
            [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
                Right right;
                uint at = (SUBGROUP_ACROSS * WIDE + wide) * N * TILE_STRIDE + depth;
                coopMatLoad(right, pool, at, TILE_STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
                [[unroll]] for (uint high = 0; high < HIGH; high++) {
                    sums[high][wide] = coopMatMulAdd(left[high], right, sums[high][wide]);
                }
            }
        }
    }
}
