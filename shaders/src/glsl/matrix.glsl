// A matmul on cooperative matrices. A workgroup's subgroups stand DOWN by ACROSS by SPLIT, and each
// holds HIGH by WIDE matrices of sums for its slice of the depth.

#include "matrices.glsl"
#include "product.glsl"
#include "halves.glsl"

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

#if SHARES > 1
#define record(share) Exchange(advance(workspace, \
    RECORDS_AT + 4 * HIGH * WIDE * M * N * (((BLOCK_INDEX - UNSHARED) * SHARES + share) * THREADS / SUBGROUP + SUBGROUP_INDEX)))

// The bits do not depend on which share came last: more than two are added in order, and two have
// the same sum either way.
bool join() {
    Exchange own = record(SHARE);
    [[unroll]] for (uint next = 0; next < HIGH * WIDE; next++) {
        coopMatStore(sums[next / WIDE][next % WIDE], own.at, next * M * N, N, gl_CooperativeMatrixLayoutRowMajor);
    }
    if (!arrives_last(BLOCK_INDEX - UNSHARED, SHARES)) return false;
    if (SHARES > 2) clear();
    [[dont_unroll]] for (uint share = 0; share < (SHARES > 2 ? SHARES : 1); share++) {
        Exchange other = record((SHARES > 2 ? share : 1 - SHARE));
        [[unroll]] for (uint next = 0; next < HIGH * WIDE; next++) {
            Sums piece;
            coopMatLoad(piece, other.at, next * M * N, N, gl_CooperativeMatrixLayoutRowMajor);
            sums[next / WIDE][next % WIDE] += piece;
        }
    }
    return true;
}
#endif

// Sums reach the epilogue through shared memory, a row of matrices at a time, so that its loads
// and stores are of neighbours.
const uint STRIDE = GROUP_WIDTH / 4 + 1;

void pool_sums(uint high) {
    barrier();
    [[unroll]] for (uint next = 0; next < HIGH; next++) {
        if (next == high) {
            [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
                uint at = (SLICE * DOWN + SUBGROUP_DOWN) * M * STRIDE + (SUBGROUP_ACROSS * WIDE + wide) * N / 4;
                coopMatStore(sums[next][wide], pool, at, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
            }
        }
    }
    barrier();
}

// The sums of a row, `skipped + own` places along it. What is known of that place is free.
vec2 pooled(uint down, const uint skipped, uint own, const uint lanes) {
    uint at = down * STRIDE + skipped / 4 + (skipped % 4 + own) / 4, first = (skipped % 4 + own) % 4;
    vec2 totals = vec2(0);
    [[unroll]] for (uint slice = 0; slice < SPLIT; slice++) {
        uint next = slice * DOWN * M * STRIDE + at;
        totals += uintBitsToFloat(uvec2(pool[next][first], pool[next][first + lanes - 1]));
    }
    return totals;
}

void finish(const uint part) {
    const uint lanes = LANES(part), columns = GROUP_WIDTH / lanes;
    const uint team = THREADS / (DOWN * M), batch = min(ceiling(columns, team), 16);
    const bool whole = columns % (batch * team) == 0 && COLUMNS(part) % columns == 0;
    uint down = BY_ROWS(part) == 1 ? THREAD % (DOWN * M) : THREAD / team;
    uint own = BY_ROWS(part) == 1 ? THREAD / (DOWN * M) : THREAD % team;
    uint end = min(columns, COLUMNS(part) - first_band * 8 / lanes);
    [[dont_unroll]] for (uint high = 0; high < HIGH; high++) {
        uint slot = first_slot + (down / M * HIGH + high) * M + down % M;
        int row = row_at(slot);
        float scale = Floats(workspace).at[slot];
        pool_sums(high);
        [[dont_unroll]] for (uint start = 0; start < columns; start += batch * team) {
            Results pending[16];
            [[unroll]] for (uint step = 0; step < batch; step++) {
                uint skipped = whole ? start + step * team : 0, rest = whole ? own : min(start + step * team + own, end - 1);
                uint column = first_band * 8 / lanes + skipped + rest;
                vec2 totals = pooled(down, skipped * lanes, rest * lanes, lanes);
                totals /= vec2(gain(part, column * lanes), gain(part, column * lanes + lanes - 1));
                pending[step] = results(part, max(row, 0), int(column), totals * scale);
            }
            [[unroll]] for (uint step = 0; step < batch; step++) {
                if (row >= 0 && (whole || start + step * team + own < end)) store(part, pending[step]);
            }
        }
    }
}
