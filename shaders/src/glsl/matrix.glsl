// A matmul on cooperative matrices. A workgroup's subgroups stand DOWN by ACROSS by SPLIT, and each
// holds HIGH by WIDE matrices of sums for its slice of the depth.

#include "matrices.glsl"
#include "product.glsl"

#define SUBGROUP_DOWN (SUBGROUP_INDEX % DOWN)
#define SUBGROUP_ACROSS (SUBGROUP_INDEX / DOWN % ACROSS)
#define SLICE (SUBGROUP_INDEX / (DOWN * ACROSS))

Sums sums[HIGH][WIDE];

void clear() {
    [[unroll]] for (uint next = 0; next < HIGH * WIDE; next++) sums[next / WIDE][next % WIDE] = Sums(0.0);
}

#if FRAGMENTS
#include "matrix_fragments.glsl"
#else
#include "matrix_shared.glsl"
#endif

// Sums reach the epilogue through shared memory, a row of matrices at a time, so that its loads
// and stores are of neighbours.
void finish(const uint part) {
    const uint lanes = LANES(part), columns = GROUP_WIDTH / lanes, stride = GROUP_WIDTH / 4 + 1;
    const uint team = THREADS / (DOWN * M), batch = min(ceiling(columns, team), 8);
    uint down = BY_ROWS(part) == 1 ? THREAD % (DOWN * M) : THREAD / team;
    uint own = BY_ROWS(part) == 1 ? THREAD / (DOWN * M) : THREAD % team;
    [[dont_unroll]] for (uint high = 0; high < HIGH; high++) {
        uint slot = first_slot + (down / M * HIGH + high) * M + down % M;
        float scale = Floats(workspace).at[slot];
        barrier();
        [[unroll]] for (uint next = 0; next < HIGH; next++) {
            if (next == high) {
                [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
                    uint at = (SLICE * DOWN + SUBGROUP_DOWN) * M * stride + (SUBGROUP_ACROSS * WIDE + wide) * N / 4;
                    coopMatStore(sums[next][wide], pool, at, stride, gl_CooperativeMatrixLayoutRowMajor);
                }
            }
        }
        barrier();
        [[dont_unroll]] for (uint start = 0; start < columns; start += batch * team) {
            const bool whole = columns % (batch * team) == 0 && COLUMNS(part) % columns == 0;
            uint end = min(columns, COLUMNS(part) - first_band * 8 / lanes);
            Results pending[8];
            [[unroll]] for (uint step = 0; step < batch; step++) {
                uint along = start + step * team + own;
                if (!whole) along = min(along, end - 1);
                vec2 totals = vec2(0);
                [[unroll]] for (uint slice = 0; slice < SPLIT; slice++) {
                    uint at = (slice * DOWN * M + down) * stride + along * lanes / 4, first = along * lanes % 4;
                    totals += uintBitsToFloat(uvec2(pool[at][first], pool[at][first + lanes - 1]));
                }
                uint column = first_band * 8 / lanes + along;
                totals /= vec2(gain(part, column * lanes), gain(part, column * lanes + lanes - 1));
                pending[step] = results(part, some_row(slot), int(column), totals * scale);
            }
            [[unroll]] for (uint step = 0; step < batch; step++) {
                if (row_at(slot) >= 0 && (whole || start + step * team + own < end)) store(part, pending[step]);
            }
        }
    }
}
