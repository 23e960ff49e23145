// A matmul on cooperative matrices. A workgroup's subgroups stand DOWN by ACROSS by SPLIT, and each
// holds HIGH by WIDE matrices of sums for its slice of the depth.

#include "matrices.glsl"
#include "functions.glsl"
#include "input.glsl"
#include "weights.glsl"

#define SUBGROUP_DOWN (gl_SubgroupID % DOWN)
#define SUBGROUP_ACROSS (gl_SubgroupID / DOWN % ACROSS)
#define SLICE (gl_SubgroupID / (DOWN * ACROSS))

const uint GROUP_ROWS = DOWN * HIGH * M, GROUP_WIDTH = ACROSS * WIDE * N;

Sums sums[HIGH][WIDE];

// void multiply(const uint part, uint first_row, uint first_band) fills `sums`.
#if FRAGMENTS
#include "matrix_fragments.glsl"
#else
#include "matrix_shared.glsl"
#endif

// Sums reach the epilogue through shared memory, a row of matrices at a time, so that its loads
// and stores are of neighbours.
void finish(const uint part, uint first_row, uint first_band) {
    const uint lanes = LANES(part), columns = GROUP_WIDTH / lanes, points = DOWN * M * columns;
    const uint stride = GROUP_WIDTH / 4 + 1, batch = min(ceiling(points, THREADS), 8);
    [[unroll]] for (uint high = 0; high < HIGH; high++) {
        barrier();
        [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
            uint at = (SLICE * DOWN + SUBGROUP_DOWN) * M * stride + (SUBGROUP_ACROSS * WIDE + wide) * N / 4;
            coopMatStore(sums[high][wide], pool, at, stride, gl_CooperativeMatrixLayoutRowMajor);
        }
        barrier();
        for (uint start = 0; start < points; start += batch * THREADS) {
            Results pending[8];
            bool wanted[8];
            [[unroll]] for (uint step = 0; step < batch; step++) {
                uint point = min(start + step * THREADS + THREAD, points - 1);
                uint down = BY_ROWS(part) == 1 ? point % (DOWN * M) : point / columns;
                uint along = BY_ROWS(part) == 1 ? point / (DOWN * M) : point % columns;
                vec2 totals = vec2(0);
                [[unroll]] for (uint slice = 0; slice < SPLIT; slice++) {
                    uint at = (slice * DOWN * M + down) * stride + along * lanes / 4, first = along * lanes % 4;
                    totals += uintBitsToFloat(uvec2(pool[at][first], pool[at][first + lanes - 1]));
                }
                uint slot = first_row + (down / M * HIGH + high) * M + down % M, column = first_band * 8 / lanes + along;
                wanted[step] = row_at(slot) >= 0 && column < COLUMNS(part) && start + step * THREADS + THREAD < points;
                totals /= vec2(gain(part, column * lanes), gain(part, column * lanes + lanes - 1));
                totals *= Floats(workspace).at[slot];
                pending[step] = results(part, some_row(slot), int(min(column, COLUMNS(part) - 1)), totals);
            }
            [[unroll]] for (uint step = 0; step < batch; step++) {
                if (wanted[step]) store(part, pending[step]);
            }
        }
    }
}

void main() {
    uint first_row = GROUP % ROW_GROUPS * GROUP_ROWS, group = GROUP / ROW_GROUPS;
    if (first_row >= SLOTS) return;
    expert = expert_of(row_at(first_row));
#ifdef LEVELS
    prepare_levels();
    barrier();
#endif
    [[unroll]] for (uint part = 0; part < PARTS; part++) {
        if (group < FIRST_GROUP(part) || group >= FIRST_GROUP(part + 1)) continue;
        [[unroll]] for (uint next = 0; next < HIGH * WIDE; next++) sums[next / WIDE][next % WIDE] = Sums(0.0);
        uint first_band = (group - FIRST_GROUP(part)) * GROUP_WIDTH / 8;
        multiply(part, first_row, first_band);
        finish(part, first_row, first_band);
    }
}
