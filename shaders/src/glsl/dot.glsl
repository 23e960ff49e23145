// A matmul by dot products, of floats or of 8-bit integers. A workgroup's crews take items of REUSE
// bands, by one of SPLIT slices of the depth, and load UNROLL tiles of an item at a time.
// With one row this is a matvec; with more, a thread holds a tile of sums.

#if INTEGER
#extension GL_EXT_integer_dot_product : require
#endif
#define AWAITS
#include "common.glsl"
#include "product.glsl"

#include "dot_input.glsl"

// A vector of a row's record, for this thread's strip of the `tile` at hand.
#if STAGED
#define prepared(row, vector) \
    Words4(advance(workspace, VALUES_AT + 16 * (record_at(first_slot, tile) + THREAD % 4))).at[row * VECTORS + 4 * vector]
#define get_scale(row) Floats(workspace).at[first_slot + row]
#else
#define prepared(row, vector) inputs[record_at(row, tile) + 4 * vector + THREAD % 4]
#define get_scale(row) scales[row]
#endif

const uint CREWS = THREADS / 32, ITEMS = GROUP_WIDTH / 8 / REUSE * SPLIT, SPAN = ceiling(TILES, SPLIT);
// The four threads of a row of weights add up their sums if they are in one subgroup.
const uint PIECES = SUBGROUP >= 4 ? 1 : 4;

Strip strips[UNROLL][REUSE];
float sums[REUSE][GROUP_ROWS];

// Adds the products of one tile of the depth.
void add_tile(const uint part, const uint step, uint tile) {
    uint lane = THREAD % 32;
#if INTEGER
    // Codes of 8 bits are made signed, which takes their offset out.
    const bool wide = BITS(part) == 8 || TABLE(part) == 1;
    const float offset = float(OFFSET(part)) - (wide ? 128.0 : 0.0);
    int words[REUSE][8];
    vec2 scale[REUSE][2];
    [[unroll]] for (uint band = 0; band < REUSE; band++) {
        [[unroll]] for (uint quad = 0; quad < 8; quad++) {
            words[band][quad] = int(codes(part, strips[step][band], quad) ^ (BITS(part) == 8 ? 0x80808080u : 0));
        }
        [[unroll]] for (uint group = 0; group < 2; group++) {
            vec2 both = scaling(part, strips[step][band], lane, group);
            float shift = MINIMUMS(part) == 0 ? offset * both.x : offset == 0.0 ? both.y : offset * both.x + both.y;
            scale[band][group] = vec2(both.x, shift);
        }
    }
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
        ivec4 halves[2] = {ivec4(prepared(row, 0)), ivec4(prepared(row, 1))};
        vec4 summary = uintBitsToFloat(prepared(row, 2));
        [[unroll]] for (uint band = 0; band < REUSE; band++) {
            ivec2 totals = ivec2(0);
            [[unroll]] for (uint quad = 0; quad < 8; quad++) {
                int product = dotPacked4x8EXT(words[band][quad], halves[quad / 4][quad % 4]);
                if (quad < 8 / GROUPS(part)) totals.x += product; else totals.y += product;
            }
            [[unroll]] for (uint group = 0; group < 2; group++) {
                if (group < GROUPS(part)) sums[band][row] += scale[band][group].x * summary.x * float(totals[group]);
                if (group < GROUPS(part) && (MINIMUMS(part) == 1 || offset != 0.0)) {
                    sums[band][row] -= scale[band][group].y * (GROUPS(part) == 1 ? summary.w : summary[1 + group]);
                }
            }
        }
    }
#else
    [[unroll]] for (uint quad = 0; quad < 8; quad++) {
        vec4 weights[REUSE];
        [[unroll]] for (uint band = 0; band < REUSE; band++) weights[band] = decoded(part, strips[step][band], lane, quad);
        [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
            vec4 x = uintBitsToFloat(prepared(row, quad));
            [[unroll]] for (uint band = 0; band < REUSE; band++) {
                vec4 w = weights[band];
                sums[band][row] = fma(w.x, x.x, fma(w.y, x.y, fma(w.z, x.z, fma(w.w, x.w, sums[band][row]))));
            }
        }
    }
#endif
}

// A crew's item in one of its rounds. Past the last, it has nothing to do.
#define item_in(round) ((round) * CREWS + THREAD / 32)
#define busy(round) (ITEMS % CREWS == 0 || item_in(round) < ITEMS)

// A batch is UNROLL tiles of an item. An item's last may have fewer.
const uint LOADS = ceiling(SPAN, UNROLL), BATCHES = ceiling(ITEMS, CREWS) * LOADS;
#define in_span(done, step) (step < SPAN - (LOADS - 1) * UNROLL || done + step < SPAN)

void load_tiles(const uint part, uint batch) {
    uint round = batch / LOADS, done = batch % LOADS * UNROLL, item = item_in(round);
    uint first = item % SPLIT * SPAN + done, lane = THREAD % 32;
    const bool regular = TILES % SPLIT == 0 && (UNROLL % 2 + SPAN % 2 == 0 || BLOCK(part) == 32);
    if (!busy(round)) return;
    [[unroll]] for (uint band = 0; band < REUSE; band++) {
        uint own = first_band + item / SPLIT * REUSE + band;
        Cursor cursor = cursor_at(part, own, first, lane);
        [[unroll]] for (uint step = 0; step < UNROLL; step++) {
            if (in_span(done, step)) {
                if (regular) strips[step][band] = load_strip(part, cursor, 0, step);
                else strips[step][band] = strip_at(part, own, min(first + step, TILES - 1), lane);
            }
        }
    }
}

uint partial_index(uint row, uint weight_row, uint piece) {
    return (piece * GROUP_ROWS + row) * GROUP_WIDTH + weight_row;
}

void add_tiles(const uint part, uint batch) {
    uint round = batch / LOADS, done = batch % LOADS * UNROLL, item = item_in(round);
    [[unroll]] for (uint step = 0; step < UNROLL; step++) {
        uint tile = item % SPLIT * SPAN + done + step;
        if (busy(round) && in_span(done, step) && (TILES % SPLIT == 0 || tile < TILES)) add_tile(part, step, tile);
    }
    if (done + UNROLL < SPAN) return;
    [[unroll]] for (uint next = 0; next < REUSE * GROUP_ROWS; next++) {
        uint band = next / GROUP_ROWS, row = next % GROUP_ROWS, weight_row = (item / SPLIT * REUSE + band) * 8 + THREAD % 32 / 4;
        float total = PIECES == 1 ? within(4, false, sums[band][row]) : sums[band][row];
        if (THREAD % 4 < PIECES && busy(round)) partials[partial_index(row, weight_row, item % SPLIT * PIECES + THREAD % PIECES)] = total;
        sums[band][row] = 0.0;
    }
}

void multiply(const uint part) {
    [[unroll]] for (uint next = 0; next < REUSE * GROUP_ROWS; next++) sums[next / GROUP_ROWS][next % GROUP_ROWS] = 0.0;
#if !STAGED
    // The first weights are on their way while the input is awaited and prepared.
    load_tiles(part, 0);
    await();
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) prepare_row(some_row(first_slot + row), row);
    barrier();
    add_tiles(part, 0);
#endif
    [[dont_unroll]] for (uint batch = 1 - STAGED; batch < BATCHES; batch++) {
        load_tiles(part, batch);
        add_tiles(part, batch);
    }
}

void finish(const uint part) {
    const uint lanes = LANES(part), columns = GROUP_WIDTH / lanes;
    barrier();
    [[dont_unroll]] for (uint start = 0; start < GROUP_ROWS * columns; start += THREADS) {
        uint point = start + THREAD, row = point / columns, column = first_band * 8 / lanes + point % columns;
        if (row >= GROUP_ROWS || row_at(first_slot + row) < 0 || column >= COLUMNS(part)) continue;
        vec2 totals = vec2(0);
        [[unroll]] for (uint piece = 0; piece < SPLIT * PIECES; piece++) {
            uint at = partial_index(row, point % columns * lanes, piece);
            totals += vec2(partials[at], partials[at + lanes - 1]);
        }
        store(part, results(part, row_at(first_slot + row), int(column), totals * get_scale(row)));
    }
}
