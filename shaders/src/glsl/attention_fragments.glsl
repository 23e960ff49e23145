// Flash attention on cooperative matrices that are filled in registers. The order of a sum is free,
// so a thread's piece is its share of two operands.
//
// Either SLICES subgroups take the same rows and different blocks, or each takes its own rows. With
// STAGED, the workgroup then loads a block once, through shared memory. A head that is too wide for
// one subgroup's registers is spread over ACROSS of them, which add up their scores.

#include "attention_pieces.glsl"

#define PART (SUBGROUP_INDEX % ACROSS)
#define SLICE (SLICES == 1 ? 0 : SUBGROUP_INDEX / ACROSS)
// A thread has OWN_ROWS: two of each of its subgroup's HIGH matrices, or one of 8 rows or fewer.
#define own_row(next) ((GROUP_ROWS > 16 ? SUBGROUP_INDEX / ACROSS * HIGH * 16 : 0) + (next) * 8 + LANE / 4)
// Where a part's elements start. The last may start early, and has zeros for the queries of others.
#define FIRST_KEY min(PART * OWN_KEYS, KEY_SIZE - OWN_KEYS)
#define FIRST_VALUE (PART * OWN_VALUES)

uvec4 queries[HIGH][OWN_KEYS / 16];
float scale[2 * HIGH], top[2 * HIGH], weight[2 * HIGH];
ivec2 seen[2 * HIGH];
// The workgroups that divide the context.
uint shares;
Sums scores[HIGH][4], sums[HIGH][OWN_VALUES / 8];

// Each query is divided by its largest value, so that it fits f16.
void load_queries() {
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        vec4 values[OWN_KEYS / 16], sizes = vec4(1e-30);
        [[unroll]] for (uint step = 0; step < OWN_KEYS / 16; step++) {
            values[step] = query_quad(own_row(next), FIRST_KEY / 16 + step, LANE % 4);
            if (FIRST_KEY + 16 * step < PART * OWN_KEYS) values[step] = vec4(0);
            sizes = max(sizes, abs(values[step]));
        }
        float largest = within(4, true, largest_of(sizes));
        scale[next] = largest * (SCALE * LOG2_E);
        [[unroll]] for (uint step = 0; step < OWN_KEYS / 16; step++) {
            vec4 scaled = values[step] * (1.0 / largest);
            if (OWN_ROWS == 1) queries[0][step] = uvec4(0);
            queries[next / 2][step][next % 2] = pair_of(scaled.xy);
            queries[next / 2][step][2 + next % 2] = pair_of(scaled.zw);
        }
    }
}

Piece carried[CARRIED];
#if STAGED
uint side = 0;
#define get_piece(piece) pool[32 * (side * PIECES + piece) + LANE]
#else
#define get_piece(piece) ((piece) < OWN_KEYS / 8 ? keys_in(carried[piece]) : values_in(carried[VALUE_BITS < 16 ? (piece) / 4 * 4 : piece], piece))
#endif

// Key piece `4 * step + column` gives the scores of positions `8 * (LANE % 4) + 2 * column`, and the
// next. So a thread's eight scores are of the positions that its value pieces hold.
#define position_in(block, at) int(32 * (block) + LANE % 4 * 8 + at)
#define sees(next, position) (position >= seen[next].x && position <= seen[next].y)

void score() {
    [[unroll]] for (uint piece = 0; piece < OWN_KEYS / 8; piece++) {
        uvec4 keys = get_piece(piece);
        [[unroll]] for (uint high = 0; high < HIGH; high++) {
            Sums total = piece < 4 ? Sums(0.0) : scores[high][piece % 4];
            total = coopMatMulAdd(left_operand(queries[high][piece / 4 * 2]), right_operand(keys.xy), total);
            scores[high][piece % 4] = coopMatMulAdd(left_operand(queries[high][piece / 4 * 2 + 1]), right_operand(keys.zw), total);
        }
    }
}

// This thread's scores of the block whose values come next.
float own[OWN_ROWS][8];

#if ACROSS > 1
// Every part adds in the same order, so all agree on the weights.
void add_parts() {
    barrier();
    [[unroll]] for (uint quad = 0; quad < 2 * OWN_ROWS; quad++) {
        const uint next = quad / 2, at = quad % 2 * 4;
        partials[quad * THREADS + THREAD] = vec4(own[next][at], own[next][at + 1], own[next][at + 2], own[next][at + 3]);
    }
    barrier();
    [[unroll]] for (uint quad = 0; quad < 2 * OWN_ROWS; quad++) {
        uint first = quad * THREADS + THREAD - PART * SUBGROUP;
        vec4 total = partials[first];
        [[unroll]] for (uint part = 1; part < ACROSS; part++) total += partials[first + part * SUBGROUP];
        [[unroll]] for (uint at = 0; at < 4; at++) own[quad / 2][quad % 2 * 4 + at] = total[at];
    }
}
#else
#define add_parts()
#endif

void take_scores(uint block, bool plain) {
    [[unroll]] for (uint at = 0; at < 8 * OWN_ROWS; at++) {
        const uint next = at / 8;
        own[next][at % 8] = scores[next / 2][at % 8 / 2][next % 2 * 2 + at % 2] * scale[next];
    }
    add_parts();
    [[unroll]] for (uint at = 0; at < 8 * OWN_ROWS; at++) own[at / 8][at % 8] = capped(own[at / 8][at % 8]);
    if (plain) return;
    [[unroll]] for (uint at = 0; at < 8 * OWN_ROWS; at++) if (!sees(at / 8, position_in(block, at % 8))) own[at / 8][at % 8] = -INFINITY;
}

// Each row's largest score, with those.
float coming_top[OWN_ROWS];

void find_tops() {
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        float largest = top[next];
        [[unroll]] for (uint at = 0; at < 8; at++) largest = max(largest, own[next][at]);
        coming_top[next] = within(4, true, largest);
    }
}

// It has no branch or shuffle, so that the driver can mix its arithmetic with the products of `score`.
void add_values(uint block, bool plain) {
    uvec4 weights[HIGH][2];
    if (OWN_ROWS == 1) weights[0] = uvec4[](uvec4(0), uvec4(0));
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        float factor = exp2(top[next] - coming_top[next]);
        top[next] = coming_top[next];
        weight[next] *= factor;
        [[unroll]] for (uint at = 0; at < OWN_VALUES / 4; at++) sums[next / 2][at / 2][next % 2 * 2 + at % 2] *= factor;
        [[unroll]] for (uint pair = 0; pair < 4; pair++) {
            vec2 both = exp2(vec2(own[next][2 * pair], own[next][2 * pair + 1]) - top[next]);
            weight[next] += both.x + both.y;
            weights[next / 2][pair / 2][pair % 2 * 2 + next % 2] = pair_of(both);
        }
    }
    uvec4 visible = uvec4(0);
    [[unroll]] for (uint at = 0; at < 8; at++) if (sees(0, position_in(block, at))) visible[at / 2] |= 0xffffu << at % 2 * 16;
    [[unroll]] for (uint piece = 0; piece < OWN_VALUES / 8; piece++) {
        uvec4 values = get_piece(OWN_KEYS / 8 + piece);
        if (STAGED == 0) values = ONE_TOKEN ? values & visible : plain ? values : cleaned(values);
        [[unroll]] for (uint high = 0; high < HIGH; high++) {
            sums[high][piece] = coopMatMulAdd(left_operand(weights[high][0]), right_operand(values.xy), sums[high][piece]);
            sums[high][piece] = coopMatMulAdd(left_operand(weights[high][1]), right_operand(values.zw), sums[high][piece]);
        }
    }
}

#define first_block(run) (run.any.x / 32 + SHARE * SLICES + SLICE)

#if STAGED
// Shared memory holds one block's values with the next block's keys, and `pages` are those of the two.
#define is_key(next) is_before(next, KEY_PIECES)
// The entry of the page table for the block after those.
uint entry;

void fetch(uvec2 pages, uint block) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint piece = min(carried_piece(next), PIECES - 1);
        carried[next] = is_key(next) ? key_piece(pages.y, block + 1, piece) : value_piece(pages.x, block, piece - KEY_PIECES);
    }
}

// Shares what was fetched for `block`, and asks for all that the next needs.
void share(Run run, inout uvec2 pages, uint block, const bool plain) {
    side ^= 1;
    uvec4 pieces[CARRIED];
    [[unroll]] for (uint next = 0; next < CARRIED; next++) pieces[next] = is_key(next) ? keys_in(carried[next]) : values_in(carried[next], carried_piece(next));
    if (!plain) {
        [[unroll]] for (uint next = 0; next < CARRIED; next++) if (!is_key(next)) pieces[next] = cleaned(pieces[next]);
    }
    [[unroll]] for (uint next = 0; next < CARRIED; next++) if (is_before(next, PIECES)) get_piece(carried_piece(next)) = pieces[next];
    pages = uvec2(pages.y, valid_page(entry));
    fetch(pages, block + 1);
    entry = Early(arguments[3]).at[entry_of(run.sequence, 32 * (block + 3))];
    barrier();
}

void attend_block(Run run, inout uvec2 pages, uint block, const bool plain) {
    take_scores(block, plain);
    find_tops();
    share(run, pages, block, plain);
    score();
    add_values(block, true);
}

// Blocks that all rows see whole have a loop of their own, in which nothing branches.
void attend_run(Run run, uint page) {
    uint block = first_block(run);
    uvec2 pages = uvec2(page);
    fetch(pages, block - 1);
    entry = Early(arguments[3]).at[entry_of(run.sequence, 32 * (block + 1))];
    share(run, pages, block - 1, true);
    score();
    [[dont_unroll]] while (block <= run.any.y / 32) {
        [[dont_unroll]] for (; is_plain(run, block); block++) attend_block(run, pages, block, true);
        [[dont_unroll]] for (; block <= run.any.y / 32 && !is_plain(run, block); block++) attend_block(run, pages, block, false);
    }
}
#else
void attend_run(Run run, uint page) {
    uint stride = shares * SLICES;
    // Where parts meet at barriers, every slice goes on for as long as the first.
    [[dont_unroll]] for (uint block = first_block(run); block - (ACROSS > 1 ? SLICE : 0) <= run.any.y / 32; block += stride) {
        uint coming = page_of(run.sequence, 32 * (block + stride));
        [[unroll]] for (uint piece = 0; piece < OWN_KEYS / 8; piece++) carried[piece] = key_piece(page, block, FIRST_KEY / 8 + piece);
        score();
        [[unroll]] for (uint piece = 0; piece < OWN_VALUES / 8; piece++) {
            if (VALUE_BITS == 16 || piece % 4 == 0) carried[OWN_KEYS / 8 + piece] = value_piece(page, block, FIRST_VALUE / 8 + piece);
        }
        take_scores(block, !ONE_TOKEN && is_plain(run, block));
        find_tops();
        add_values(block, is_plain(run, block));
        page = coming;
    }
}
#endif

void main() {
    if (GROUP >= ROW_GROUPS * SPLIT * KV_HEADS || FIRST_ROW >= ROW_COUNT) return;
    // The first page and the queries are asked for together.
    Run run = run_from(token_of(0));
    uint page = page_of(run.sequence, 32 * first_block(run));
    load_queries();
    shares = shares_for(run, 2 * 32 * SLICES);
    if (SHARE >= shares) return;
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        top[next] = LOWEST;
        weight[next] = 0.0;
    }
    [[unroll]] for (uint next = 0; next < HIGH * OWN_VALUES / 8; next++) sums[next % HIGH][next / HIGH] = Sums(0.0);
    [[dont_unroll]] while (true) {
        [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) seen[next] = seen_in(run, own_row(next));
        attend_run(run, page);
        if (ONE_TOKEN || run.end > token_of(GROUP_ROWS)) break;
        run = run_from(run.end);
        page = page_of(run.sequence, 32 * first_block(run));
    }
    [[unroll]] for (uint next = 0; next < OWN_ROWS; next++) {
        uint row = own_row(next);
        float total = within(4, false, weight[next]);
#ifndef OUTPUTS
        if (exists(row)) {
            float inverse = 1.0 / divisor(row, top[next], total);
            uvec2 result = advance(arguments[6], 4 * (row_index(row) * VALUE_SIZE + FIRST_VALUE + LANE % 4 * 2));
            [[unroll]] for (uint piece = 0; piece < OWN_VALUES / 8; piece++) {
                vec2 pair = vec2(sums[next / 2][piece][next % 2 * 2], sums[next / 2][piece][next % 2 * 2 + 1]);
                OutWords2(result).at[4 * piece] = floatBitsToUint(pair * inverse);
            }
        }
#else
        if (row < GROUP_ROWS) {
            if (LANE % 4 == 0 && PART == 0) totals[SLICE * GROUP_ROWS + row] = vec2(top[next], total);
            [[unroll]] for (uint at = 0; at < OWN_VALUES / 4; at++) {
                uint element = FIRST_VALUE + at / 2 * 8 + LANE % 4 * 2 + at % 2;
                output_at((SLICE * GROUP_ROWS + row) * VALUE_SIZE + element) = sums[next / 2][at / 2][next % 2 * 2 + at % 2];
            }
        }
#endif
    }
#ifdef OUTPUTS
    finish(shares);
#endif
}
