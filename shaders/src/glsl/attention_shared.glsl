// Flash attention on cooperative matrices of any layout. Keys and values pass through shared memory,
// and so do the M rows of each subgroup, on its desk. There a team of threads has a row, and each of
// them OCTETS of its 32 columns. For a wide head, SPLIT workgroups each sum a share of the values.

#include "attention_pieces.glsl"

const uint TEAM = 4 / OCTETS;

#define FIRST_VALUE (SHARE * OWN_VALUES)
#define ROW (THREAD / TEAM)
#define DESK (DESKS_AT + SUBGROUP_INDEX * M * DESK_STRIDE)
#define on_desk(vector) pool[DESKS_AT + ROW * DESK_STRIDE + vector]
#define own(next, count) (THREAD % TEAM * (count) + next)
#define from_desk(matrix, vector) coopMatLoad(matrix, pool, DESK + vector, DESK_STRIDE, gl_CooperativeMatrixLayoutRowMajor)
#define to_desk(matrix, vector) coopMatStore(matrix, pool, DESK + vector, DESK_STRIDE, gl_CooperativeMatrixLayoutRowMajor)
#define hand_over() controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease)
#define octet_of(a, b) uvec4(pair_of(a.xy), pair_of(a.zw), pair_of(b.xy), pair_of(b.zw))

Left queries[KEY_SIZE / K];
Sums sums[OWN_VALUES / N];
float scale, top = LOWEST, weight = 0.0;
Piece carried[CARRIED];

// Each query is divided by its largest value, so that it fits f16.
void load_queries() {
    vec4 sizes = vec4(1e-30);
    for (uint next = 0; next < KEY_SIZE / 16 * OCTETS; next++) sizes = max(sizes, abs(query_quad(ROW, next / OCTETS, own(next % OCTETS, OCTETS))));
    float largest = within(TEAM, true, largest_of(sizes));
    scale = largest * (SCALE * LOG2_E);
    [[unroll]] for (uint chunk = 0; chunk < KEY_SIZE / 32; chunk++) {
        [[unroll]] for (uint next = 0; next < OCTETS; next++) {
            vec4 a = query_quad(ROW, 2 * chunk, own(next, OCTETS)) / largest, b = query_quad(ROW, 2 * chunk + 1, own(next, OCTETS)) / largest;
            on_desk(own(next, OCTETS)) = octet_of(a, b);
        }
        hand_over();
        [[unroll]] for (uint step = 0; step < 32 / K; step++) from_desk(queries[chunk * 32 / K + step], step * K / 8);
        hand_over();
    }
}

void fetch(uint page, uint block) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint piece = min(carried_piece(next), PIECES - 1);
        carried[next] = is_before(next, KEY_PIECES) ? key_piece(page, block, piece) : value_piece(page, block, FIRST_VALUE / 8 + piece - KEY_PIECES);
    }
}

void share(bool plain) {
    barrier();
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint piece = carried_piece(next);
        if (is_before(next, KEY_PIECES)) {
            pool[key_position(piece) * KEY_STRIDE + piece / 4 * 4 + CREW_LANE % 4] = keys_in(carried[next]);
        } else if (is_before(next, PIECES)) {
            uvec4 values = values_in(carried[next], piece);
            pool[VALUES_AT + (8 * (piece - KEY_PIECES) + CREW_LANE / 4) * VALUE_STRIDE + CREW_LANE % 4] = plain ? values : cleaned(values);
        }
    }
    barrier();
}

Sums add_product(Left left, uint at, uint stride, Sums total) {
    Right right;
    coopMatLoad(right, pool, at, stride, gl_CooperativeMatrixLayoutColumnMajor);
    return coopMatMulAdd(left, right, total);
}

void score() {
    for (uint column = 0; column < 32; column += N) {
        Sums scores = Sums(0.0);
        [[unroll]] for (uint step = 0; step < KEY_SIZE / K; step++) scores = add_product(queries[step], column * KEY_STRIDE + step * K / 8, KEY_STRIDE, scores);
        to_desk(scores, column / 4);
    }
    hand_over();
}

// Replaces the scores by their weights, and after those by the factor of the sums so far.
void weigh(uint block, ivec2 seen) {
    vec4 scores[2 * OCTETS], tops = vec4(top);
    [[unroll]] for (uint next = 0; next < 2 * OCTETS; next++) {
        vec4 products = uintBitsToFloat(on_desk(own(next, 2 * OCTETS))) * scale;
        [[unroll]] for (uint at = 0; at < 4; at++) {
            int position = int(32 * block + 4 * own(next, 2 * OCTETS) + at);
            scores[next][at] = position >= seen.x && position <= seen.y ? capped(products[at]) : -INFINITY;
        }
        tops = max(tops, scores[next]);
    }
    float largest = within(TEAM, true, largest_of(tops)), factor = exp2(top - largest);
    top = largest;
    weight *= factor;
    hand_over();
    [[unroll]] for (uint next = 0; next < OCTETS; next++) {
        vec4 a = exp2(scores[2 * next] - top), b = exp2(scores[2 * next + 1] - top);
        weight += dot(a + b, vec4(1));
        on_desk(own(next, OCTETS)) = octet_of(a, b);
        on_desk(4 + own(next, OCTETS)) = uvec4(floatBitsToUint(factor));
    }
    hand_over();
}

void add_values() {
    Sums factors;
    from_desk(factors, 4);
    [[unroll]] for (uint next = 0; next < OWN_VALUES / N; next++) sums[next] *= factors;
    for (uint step = 0; step < 4; step += K / 8) {
        Left weights;
        from_desk(weights, step);
        [[unroll]] for (uint next = 0; next < OWN_VALUES / N; next++) sums[next] = add_product(weights, VALUES_AT + next * N * VALUE_STRIDE + step, VALUE_STRIDE, sums[next]);
    }
}

void attend_run(Run run) {
    ivec2 seen = seen_in(run, ROW);
    fetch(page_of(run.sequence, run.any.x), run.any.x / 32);
    [[dont_unroll]] for (uint block = run.any.x / 32; block <= run.any.y / 32; block++) {
        uint coming = page_of(run.sequence, 32 * (block + 1));
        share(is_plain(run, block));
        score();
        fetch(coming, block + 1);
        weigh(block, seen);
        add_values();
    }
}

void main() {
    if (GROUP >= ROW_GROUPS * KV_HEADS * SPLIT || FIRST_ROW >= ROW_COUNT) return;
    load_queries();
    [[unroll]] for (uint next = 0; next < OWN_VALUES / N; next++) sums[next] = Sums(0.0);
    [[dont_unroll]] for (uint token = token_of(0); token <= token_of(GROUP_ROWS);) {
        Run run = run_from(token);
        attend_run(run);
        token = run.end;
    }
    float inverse = 1.0 / divisor(ROW, top, within(TEAM, false, weight));
    [[unroll]] for (uint chunk = 0; chunk < OWN_VALUES / 32; chunk++) {
        hand_over();
        [[unroll]] for (uint step = 0; step < 32 / N; step++) to_desk(sums[chunk * 32 / N + step], step * N / 4);
        hand_over();
        [[unroll]] for (uint next = 0; next < 2 * OCTETS; next++) {
            uint quad = own(next, 2 * OCTETS);
            if (exists(ROW)) OutFloats4(arguments[6]).at[(row_index(ROW) * VALUE_SIZE + FIRST_VALUE) / 4 + 8 * chunk + quad] = uintBitsToFloat(on_desk(quad)) * inverse;
        }
    }
}
