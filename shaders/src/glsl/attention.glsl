// Flash attention on any device. In a block, each thread first scores REUSE positions for all rows,
// and then sums ELEMENTS of the values for all rows. Reading shared memory is the limit, so each
// query and each weight that a thread reads serves all of these.

#include "common.glsl"
#include "attention_common.glsl"

const uint KEY_OCTETS = ceiling(KEY_SIZE, 8), BLOCK = REUSE * THREADS;

// Until the end, `outputs` holds these.
#define queries(at) outputs[at]
#define weights(at) outputs[2 * GROUP_ROWS * KEY_OCTETS + (at)]

float add_quad(vec4 a, vec4 b, float total) {
    return fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, total))));
}

#define add_octet(a, b, total) add_quad(a[0], b[0], add_quad(a[1], b[1], total))

// Eight neighbouring floats of 16 bits.
mat2x4 widened(uvec4 pairs, const bool brain) {
    vec4 even = uintBitsToFloat(pairs << 16), odd = uintBitsToFloat(pairs & 0xffff0000u);
    if (brain) return mat2x4(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
    return mat2x4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y), unpackHalf2x16(pairs.z), unpackHalf2x16(pairs.w));
}

// What the codes of an element stand for in four words, but for their scales.
vec4 levels(uvec4 words, uint element, const uint bits) {
    return vec4(ivec4(words >> bit_for(element, bits) & (1u << bits) - 1) - (1 << bits - 1));
}

// Eight elements of a key. A `place` is a position in a page, counted through heads and pages.
mat2x4 key_octet(uint place, uint octet) {
#ifdef KEY_SCALES
    float scale = float(Halves(KEY_SCALES).at[scale_for(place / PAGE, KEY_SIZE, 8 * octet, place)]);
    mat2x4 keys;
    [[unroll]] for (uint quad = 0; quad < 2; quad++) {
        uint element = 8 * octet + 4 * quad;
        keys[quad] = levels(Words4(KEYS).at[(place * (KEY_SIZE / 32 * KEY_BITS) + word_for(element, KEY_BITS)) / 4], element, KEY_BITS) * scale;
    }
    return keys;
#else
    uint start = place * KEY_SIZE;
    if (ALIGNED == 1) return widened(Words4(KEYS).at[start / 8 + octet], KEY_BRAIN == 1);
    uvec4 pairs = uvec4(0);
    [[unroll]] for (uint next = 0; next < 8; next++) {
        if (8 * octet + next < KEY_SIZE) pairs[next / 2] |= uint(Shorts(KEYS).at[start + 8 * octet + next]) << next % 2 * 16;
    }
    return widened(pairs, KEY_BRAIN == 1);
#endif
}

#ifdef VALUE_SCALES
#define value_start(head, position) scale_for(head, VALUE_SIZE, 0, position)
#else
#define value_start(head, position) ((head) * PAGE * VALUE_SIZE + (position) % PAGE)
#endif

// An element of the values at eight positions.
mat2x4 value_octet(uint element, uint octet) {
    uint start = starts[8 * octet];
#ifdef VALUE_SCALES
    mat2x4 values = widened(cleaned(Words4(VALUE_SCALES).at[(start + element / 32 * PAGE) / 8]), false);
    uint words = (start / PAGE * VALUE_BITS + word_for(element, VALUE_BITS)) * PAGE + start % PAGE;
    [[unroll]] for (uint quad = 0; quad < 2; quad++) values[quad] *= levels(Words4(VALUES).at[words / 4 + quad], element, VALUE_BITS);
    return values;
#else
    if (ALIGNED == 1) return widened(cleaned(Words4(VALUES).at[(start + element * PAGE) / 8]), VALUE_BRAIN == 1);
    uvec4 pairs = uvec4(0);
    [[unroll]] for (uint next = 0; next < 8; next++) {
        pairs[next / 2] |= uint(Shorts(VALUES).at[starts[8 * octet + next] + element * PAGE]) << next % 2 * 16;
    }
    return widened(cleaned(pairs), VALUE_BRAIN == 1);
#endif
}

float top[GROUP_ROWS], weight[GROUP_ROWS], sums[ELEMENTS][GROUP_ROWS], scores[REUSE][GROUP_ROWS];

#define own_place(next) (next * THREADS + THREAD)

// Positions past the run's last are scored as that one, which is in the cache already.
void score(Run run, uint first, out uint heads[REUSE]) {
    uint places[REUSE];
    [[unroll]] for (uint next = 0; next < REUSE; next++) {
        uint position = min(first + own_place(next), run.any.y);
        heads[next] = page_of(run.sequence, position) * KV_HEADS + KV_HEAD;
        places[next] = heads[next] * PAGE + position % PAGE;
        [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) scores[next][row] = 0.0;
    }
    if (first + THREAD > run.any.y) return;
    [[dont_unroll]] for (uint start = 0; start < KEY_OCTETS; start += KEY_BATCH) {
        [[unroll]] for (uint step = 0; step < KEY_BATCH; step++) {
            mat2x4 keys[REUSE];
            [[unroll]] for (uint next = 0; next < REUSE; next++) keys[next] = key_octet(places[next], start + step);
            [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
                uint at = 2 * (row * KEY_OCTETS + start + step);
                mat2x4 query = mat2x4(queries(at), queries(at + 1));
                [[unroll]] for (uint next = 0; next < REUSE; next++) scores[next][row] = add_octet(keys[next], query, scores[next][row]);
            }
        }
    }
}

// Turns the scores into `weights`, and brings the sums so far to their scale.
void weigh(Run run, uint first) {
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
        ivec2 seen = seen_in(run, row);
        float largest = -INFINITY;
        [[unroll]] for (uint next = 0; next < REUSE; next++) {
            int position = int(first + own_place(next));
            scores[next][row] = position >= seen.x && position <= seen.y ? capped(scores[next][row]) : -INFINITY;
#ifdef SLOPE_BITS
            uint own = row_index(row) % (KV_HEADS * QUERY_HEADS);
            scores[next][row] -= uintBitsToFloat(SLOPE_BITS(own)) * LOG2_E * float(seen.y - position);
#endif
            largest = max(largest, scores[next][row]);
        }
        largest = within(SUBGROUP, true, largest);
        if (THREAD % SUBGROUP == 0) maxima[row * THREADS / SUBGROUP + THREAD / SUBGROUP] = largest;
    }
    barrier();
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
        float largest = top[row];
        for (uint other = 0; other < THREADS / SUBGROUP; other++) largest = max(largest, maxima[row * THREADS / SUBGROUP + other]);
        float factor = exp2(top[row] - largest);
        top[row] = largest;
        weight[row] *= factor;
        [[unroll]] for (uint next = 0; next < ELEMENTS; next++) sums[next][row] *= factor;
        [[unroll]] for (uint next = 0; next < REUSE; next++) {
            float own = exp2(scores[next][row] - largest);
            weight[row] += own;
            weights((row * BLOCK + own_place(next)) / 4)[THREAD % 4] = own;
        }
    }
}

void add_values(uint octets) {
    [[dont_unroll]] for (uint start = 0; start < octets; start += VALUE_BATCH) {
        [[unroll]] for (uint step = 0; step < VALUE_BATCH; step++) {
            mat2x4 values[ELEMENTS];
            [[unroll]] for (uint next = 0; next < ELEMENTS; next++) values[next] = value_octet(min(own_place(next), VALUE_SIZE - 1), start + step);
            [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
                uint at = row * BLOCK / 4 + 2 * (start + step);
                mat2x4 own = mat2x4(weights(at), weights(at + 1));
                [[unroll]] for (uint next = 0; next < ELEMENTS; next++) sums[next][row] = add_octet(values[next], own, sums[next][row]);
            }
        }
    }
}

void attend(Run run, uint first) {
    uint heads[REUSE];
    score(run, first, heads);
    barrier();
    [[unroll]] for (uint next = 0; next < REUSE; next++) starts[own_place(next)] = value_start(heads[next], first + own_place(next));
    weigh(run, first);
    barrier();
    add_values(min(BLOCK / 8, (run.any.y - first) / 8 + 1));
}

void main() {
    if (GROUP >= ROW_GROUPS * SPLIT * KV_HEADS || FIRST_ROW >= ROW_COUNT) return;
    uint shares = shares_for(run_from(token_of(0)), BLOCK);
    if (SHARE >= shares) return;
    for (uint at = THREAD; at < GROUP_ROWS * 8 * KEY_OCTETS; at += THREADS) {
        uint element = at % (8 * KEY_OCTETS), start = row_index(at / (8 * KEY_OCTETS)) * KEY_SIZE;
        queries(at / 4)[at % 4] = element < KEY_SIZE ? Floats(arguments[0]).at[start + element] * (SCALE * LOG2_E) : 0.0;
    }
    barrier();
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
        top[row] = LOWEST;
        weight[row] = 0.0;
        [[unroll]] for (uint next = 0; next < ELEMENTS; next++) sums[next][row] = 0.0;
    }
    for (uint token = token_of(0); token <= token_of(GROUP_ROWS);) {
        Run run = run_from(token);
        uvec2 blocks = uvec2(run.any) / BLOCK;
        for (uint block = blocks.x + SHARE; block <= blocks.y; block += shares) attend(run, block * BLOCK);
        token = run.end;
    }
    barrier();
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
        float total = across(THREADS, false, weight[row]);
        if (THREAD == 0) totals[row] = vec2(top[row], total);
        [[unroll]] for (uint next = 0; next < ELEMENTS; next++) {
            if (own_place(next) < VALUE_SIZE) output_at(row * VALUE_SIZE + own_place(next)) = sums[next][row];
        }
    }
    finish(shares);
}
