// Flash attention on cooperative matrices that are filled in registers, in blocks of 32 positions.
// The order of a sum is free, so a thread takes 8 neighbouring elements of a key, or positions of a
// value, with one load: a piece, which is its share of two operands.
//
// Either SLICES subgroups take the same rows and different blocks, or, with STAGED, each takes its
// own rows and the workgroup loads a block once, through shared memory.

#include "matrices.glsl"
#include "attention_common.glsl"

#define SLICE (STAGED == 1 ? 0 : SUBGROUP_INDEX)
// A thread has two rows of each of its subgroup's HIGH matrices.
#define own_row(next) ((STAGED == 1 ? SUBGROUP_INDEX * HIGH * 16 : 0) + (next) * 8 + LANE / 4)

const uint KEY_PIECES = KEY_SIZE / 8, VALUE_PIECES = VALUE_SIZE / 8, PIECES = KEY_PIECES + VALUE_PIECES;

// With 8 rows or fewer, a thread's second is empty.
const uint OWN_ROWS = GROUP_ROWS <= 8 ? 1 : 2 * HIGH;

uvec4 queries[HIGH][KEY_SIZE / 16];
float scale[2 * HIGH], top[2 * HIGH], weight[2 * HIGH];
ivec2 seen[2 * HIGH];
Sums sums[HIGH][VALUE_PIECES];

// Each query is divided by its largest value, so that it fits f16.
void load_queries() {
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        vec4 values[KEY_SIZE / 16], sizes = vec4(1e-30);
        [[unroll]] for (uint step = 0; step < KEY_SIZE / 16; step++) {
            values[step] = Floats4(arguments[0]).at[row_index(own_row(next)) * KEY_SIZE / 4 + step / 2 * 8 + LANE % 4 * 2 + step % 2];
            sizes = max(sizes, abs(values[step]));
        }
        float largest = within(4, true, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
        scale[next] = largest * (SCALE * LOG2_E);
        [[unroll]] for (uint step = 0; step < KEY_SIZE / 16; step++) {
            vec4 scaled = values[step] * (1.0 / largest);
            if (OWN_ROWS == 1) queries[0][step] = uvec4(0);
            queries[next / 2][step][next % 2] = packHalf2x16(scaled.xy);
            queries[next / 2][step][2 + next % 2] = packHalf2x16(scaled.zw);
        }
    }
}

// Key piece `4 * step + column` is for the scores of positions `8 * (LANE % 4) + 2 * column`, and
// the next. So a thread's eight scores are of the positions that its value pieces hold.
uvec4 load_piece(uint page, uint block, uint piece) {
    uint head = page * KV_HEADS + KV_HEAD, first = 32 * block % PAGE;
    if (piece < KEY_PIECES) {
        uvec2 own = advance(KEYS, 2 * ((head * PAGE + first + LANE / 8 * 8 + LANE / 4 % 2) * KEY_SIZE + LANE % 4 * 8));
        return Words4(own).at[piece % 4 * KEY_SIZE / 4 + piece / 4 * 4];
    }
    uvec2 own = advance(VALUES, 2 * ((head * VALUE_SIZE + LANE / 4) * PAGE + first + LANE % 4 * 8));
    return Words4(own).at[(piece - KEY_PIECES) * PAGE];
}

uvec4 cleaned(uvec4 piece) {
    return uvec4(finite(piece.x), finite(piece.y), finite(piece.z), finite(piece.w));
}

#if STAGED
const uint SUBGROUPS = THREADS / 32, CARRIED = ceiling(PIECES, SUBGROUPS);
uint side = 0;
#define get_piece(piece) pool[32 * (side * PIECES + piece) + LANE]
#else
const uint CARRIED = PIECES;
#define get_piece(piece) carried[piece]
#endif
uvec4 carried[CARRIED];

void attend(uint page, uint block, bool plain) {
    Sums scores[HIGH][4];
    [[unroll]] for (uint piece = 0; piece < KEY_PIECES; piece++) {
        uvec4 keys = get_piece(piece);
        [[unroll]] for (uint high = 0; high < HIGH; high++) {
            Sums total = piece < 4 ? Sums(0.0) : scores[high][piece % 4];
            total = coopMatMulAdd(left_operand(queries[high][piece / 4 * 2]), right_operand(keys.xy), total);
            scores[high][piece % 4] = coopMatMulAdd(left_operand(queries[high][piece / 4 * 2 + 1]), right_operand(keys.zw), total);
        }
    }
#if !STAGED
    [[unroll]] for (uint piece = KEY_PIECES; piece < PIECES; piece++) carried[piece] = load_piece(page, block, piece);
#endif
    uvec4 weights[HIGH][2];
    if (OWN_ROWS == 1) weights[0] = uvec4[](uvec4(0), uvec4(0));
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        float own[8], largest = top[next];
        [[unroll]] for (uint at = 0; at < 8; at++) own[at] = capped(scores[next / 2][at / 2][next % 2 * 2 + at % 2] * scale[next]);
        if (ONE_TOKEN || !plain) {
            [[unroll]] for (uint at = 0; at < 8; at++) {
                int position = int(32 * block + LANE % 4 * 8 + at);
                if (position < seen[next].x || position > seen[next].y) own[at] = -INFINITY;
            }
        }
        [[unroll]] for (uint at = 0; at < 8; at++) largest = max(largest, own[at]);
        largest = within(4, true, largest);
        // Weights may reach 2^8, so that the sums seldom need scaling.
        if (largest > top[next] + 8.0) {
            float factor = exp2(top[next] - largest);
            top[next] = largest;
            weight[next] *= factor;
            [[unroll]] for (uint at = 0; at < 2 * VALUE_PIECES; at++) sums[next / 2][at / 2][next % 2 * 2 + at % 2] *= factor;
        }
        [[unroll]] for (uint pair = 0; pair < 4; pair++) {
            vec2 both = exp2(vec2(own[2 * pair], own[2 * pair + 1]) - top[next]);
            weight[next] += both.x + both.y;
            weights[next / 2][pair / 2][pair % 2 * 2 + next % 2] = packHalf2x16(both);
        }
    }
    uvec4 visible = uvec4(0);
    [[unroll]] for (uint at = 0; at < 8; at++) {
        int position = int(32 * block + LANE % 4 * 8 + at);
        if (position >= seen[0].x && position <= seen[0].y) visible[at / 2] |= 0xffffu << at % 2 * 16;
    }
    [[unroll]] for (uint piece = 0; piece < VALUE_PIECES; piece++) {
        uvec4 values = get_piece(KEY_PIECES + piece);
        if (STAGED == 0) values = ONE_TOKEN ? values & visible : plain ? values : cleaned(values);
        [[unroll]] for (uint high = 0; high < HIGH; high++) {
            sums[high][piece] = coopMatMulAdd(left_operand(weights[high][0]), right_operand(values.xy), sums[high][piece]);
            sums[high][piece] = coopMatMulAdd(left_operand(weights[high][1]), right_operand(values.zw), sums[high][piece]);
        }
    }
}

void fetch(uint page, uint block) {
    [[unroll]] for (uint next = 0; next < (STAGED == 1 ? CARRIED : KEY_PIECES); next++) {
        carried[next] = load_piece(page, block, STAGED == 1 ? min(SUBGROUP_INDEX * CARRIED + next, PIECES - 1) : next);
    }
}

#define first_block(run) (run.any.x / 32 + SHARE * SLICES + SLICE)

void attend_run(Run run, uint page, uint stride) {
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) seen[next] = seen_in(run, own_row(next));
    uint block = first_block(run);
#if STAGED
    fetch(page, block);
    page = page_of(run.sequence, 32 * (block + stride));
#endif
    [[dont_unroll]] for (; block <= run.any.y / 32; block += stride) {
        bool plain = 32 * block >= run.all.x && 32 * block + 31 <= run.all.y;
        uint coming = page_of(run.sequence, 32 * (block + (1 + STAGED) * stride));
#if STAGED
        side ^= 1;
        [[unroll]] for (uint next = 0; next < CARRIED; next++) {
            uint piece = SUBGROUP_INDEX * CARRIED + next;
            if (!plain && piece >= KEY_PIECES) carried[next] = cleaned(carried[next]);
            if (PIECES % SUBGROUPS == 0 || piece < PIECES) get_piece(piece) = carried[next];
        }
        fetch(page, block + stride);
        barrier();
#else
        fetch(page, block);
#endif
        attend(page, block, plain);
        page = coming;
    }
}

void main() {
    if (GROUP >= ROW_GROUPS * SPLIT * KV_HEADS || FIRST_ROW >= ROW_COUNT) return;
    // The first page and the queries are asked for together.
    Run run = run_from(token_of(0));
    uint page = page_of(run.sequence, 32 * first_block(run));
    load_queries();
    uint shares = shares_for(2 * 32 * SLICES);
    if (SHARE >= shares) return;
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        top[next] = LOWEST;
        weight[next] = 0.0;
    }
    [[unroll]] for (uint next = 0; next < HIGH * VALUE_PIECES; next++) sums[next % HIGH][next / HIGH] = Sums(0.0);
    [[dont_unroll]] while (true) {
        attend_run(run, page, shares * SLICES);
        if (ONE_TOKEN || run.end > token_of(GROUP_ROWS)) break;
        run = run_from(run.end);
        page = page_of(run.sequence, 32 * first_block(run));
    }
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        uint row = own_row(next);
        float total = within(4, false, weight[next]);
#if STAGED
        if (!exists(row)) continue;
        uvec2 result = advance(arguments[6], 4 * (row_index(row) * VALUE_SIZE + LANE % 4 * 2));
        [[unroll]] for (uint piece = 0; piece < VALUE_PIECES; piece++) {
            vec2 pair = vec2(sums[next / 2][piece][next % 2 * 2], sums[next / 2][piece][next % 2 * 2 + 1]);
            OutWords2(result).at[4 * piece] = floatBitsToUint(pair * (1.0 / total));
        }
#else
        if (row >= GROUP_ROWS) continue;
        if (LANE % 4 == 0) totals[SLICE * GROUP_ROWS + row] = vec2(top[next], total);
        [[unroll]] for (uint at = 0; at < 2 * VALUE_PIECES; at++) {
            uint element = at / 2 * 8 + LANE % 4 * 2 + at % 2;
            outputs[(SLICE * GROUP_ROWS + row) * VALUE_SIZE + element] = sums[next / 2][at / 2][next % 2 * 2 + at % 2];
        }
#endif
    }
#if !STAGED
    finish(shares);
#endif
}
