// A matmul by dot products, of floats or of 8-bit integers. A workgroup covers GROUP_ROWS rows of
// the input and GROUP_BANDS bands of weights. Its crews take items of REUSE bands, by one of SPLIT
// slices of the depth. With one row this is a matvec; with more, a thread holds a tile of sums.

#if INTEGER
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "functions.glsl"
#include "input.glsl"
#include "weights.glsl"

#if STAGED
#define get_floats(index) Floats4(advance(workspace, VALUES_AT)).at[index]
#define get_words(index) Words4(advance(workspace, VALUES_AT)).at[index]
#define get_summary(index) Floats4(advance(workspace, SUMMARIES_AT)).at[index]
#define get_scale(index) Floats(workspace).at[index]
#else
#include "dot_input.glsl"
#define get_floats(index) inputs[index]
#define get_words(index) inputs[index]
#define get_summary(index) summaries[index]
#define get_scale(index) scales[index]
#endif

const uint CREWS = THREADS / 32, ITEMS = GROUP_BANDS / REUSE * SPLIT, SPAN = ceiling(TILES, SPLIT);
// The four threads of a row of weights add up their sums if they are in one subgroup.
const uint PIECES = SUBGROUP >= 4 ? 1 : 4;

Strip strips[UNROLL][REUSE];
float sums[REUSE][GROUP_ROWS];

// Adds the products of one tile of the depth. `slot` is the first row's place among those prepared.
void multiply(const uint part, const uint step, uint tile, uint slot) {
    uint lane = THREAD % 32, strip = THREAD % 4;
#if INTEGER
    // Codes of 8 bits are made signed, which takes their offset out.
    const bool wide = BITS(part) == 8 || TABLE(part) == 1;
    const float offset = float(OFFSET(part)) - (wide ? 128.0 : 0.0);
    int words[REUSE][8];
    vec2 scale[REUSE][2];
    [[unroll]] for (uint band = 0; band < REUSE; band++) {
        [[unroll]] for (uint quad = 0; quad < 8; quad++) {
            words[band][quad] = int(codes(part, strips[step][band], quad) ^ (wide ? 0x80808080u : 0));
        }
        [[unroll]] for (uint group = 0; group < GROUPS(part); group++) {
            vec2 both = scaling(part, strips[step][band], lane, group);
            float shift = MINIMUMS(part) == 0 ? offset * both.x : offset == 0.0 ? both.y : offset * both.x + both.y;
            scale[band][group] = vec2(both.x, shift);
        }
    }
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
        uint at = (slot + row) * TILES + tile;
        ivec4 halves[2] = {ivec4(get_words(8 * at + strip)), ivec4(get_words(8 * at + 4 + strip))};
        vec4 summary = get_summary(4 * at + strip);
        [[unroll]] for (uint band = 0; band < REUSE; band++) {
            [[unroll]] for (uint group = 0; group < GROUPS(part); group++) {
                const uint quads = 8 / GROUPS(part);
                int total = 0;
                [[unroll]] for (uint quad = group * quads; quad < (group + 1) * quads; quad++) {
                    total += dotPacked4x8EXT(words[band][quad], halves[quad / 4][quad % 4]);
                }
                sums[band][row] += scale[band][group].x * summary.x * float(total);
                if (MINIMUMS(part) == 1 || offset != 0.0) {
                    sums[band][row] -= scale[band][group].y * summary[GROUPS(part) == 1 ? 3 : 1 + group];
                }
            }
        }
    }
#else
    [[unroll]] for (uint quad = 0; quad < 8; quad++) {
        vec4 weights[REUSE];
        [[unroll]] for (uint band = 0; band < REUSE; band++) weights[band] = decoded(part, strips[step][band], lane, quad);
        [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
            vec4 x = get_floats(32 * ((slot + row) * TILES + tile) + 4 * quad + strip);
            [[unroll]] for (uint band = 0; band < REUSE; band++) {
                vec4 w = weights[band];
                sums[band][row] = fma(w.x, x.x, fma(w.y, x.y, fma(w.z, x.z, fma(w.w, x.w, sums[band][row]))));
            }
        }
    }
#endif
}

void load(const uint part, uint first_band, uint item, uint done) {
    [[unroll]] for (uint band = 0; band < REUSE; band++) {
        uvec2 address = band_address(part, first_band + item / SPLIT * REUSE + band);
        [[unroll]] for (uint step = 0; step < UNROLL; step++) {
            uint tile = item % SPLIT * SPAN + done + step;
            strips[step][band] = load_strip(part, address, TILES % SPLIT == 0 ? tile : min(tile, TILES - 1), THREAD % 32);
        }
    }
}

void clear() {
    [[unroll]] for (uint band = 0; band < REUSE; band++) {
        [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) sums[band][row] = 0.0;
    }
}

uint partial_index(uint row, uint weight_row, uint piece) {
    return (piece * GROUP_ROWS + row) * GROUP_BANDS * 8 + weight_row;
}

void keep_sums(uint item) {
    [[unroll]] for (uint band = 0; band < REUSE; band++) {
        [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) {
            float total = PIECES == 1 ? within(4, false, sums[band][row]) : sums[band][row];
            uint weight_row = (item / SPLIT * REUSE + band) * 8 + THREAD % 32 / 4;
            if (THREAD % 4 < PIECES) partials[partial_index(row, weight_row, item % SPLIT * PIECES + THREAD % PIECES)] = total;
        }
    }
}

void run(const uint part, uint first_row, uint first_band) {
    uint item = THREAD / 32, done = 0, slot = STAGED == 1 ? first_row : 0;
    if (first_row >= SLOTS) return;
    expert = expert_of(row_at(first_row));
    // The first weights are on their way while the input is prepared.
    load(part, first_band, item, done);
    prepare_levels();
#if !STAGED
    [[unroll]] for (uint row = 0; row < GROUP_ROWS; row++) prepare_row(some_row(first_row + row), row);
#endif
    barrier();

    clear();
    while (item < ITEMS) {
        [[unroll]] for (uint step = 0; step < UNROLL; step++) {
            uint tile = item % SPLIT * SPAN + done + step;
            if (TILES % SPLIT == 0 || tile < TILES) multiply(part, step, tile, slot);
        }
        done += UNROLL;
        if (UNROLL == SPAN || done == SPAN) {
            keep_sums(item);
            clear();
            item += CREWS;
            done = 0;
            if (ITEMS <= CREWS || item >= ITEMS) break;
        }
        load(part, first_band, item, done);
    }
    barrier();

    const uint lanes = LANES(part), columns = GROUP_BANDS * 8 / lanes;
    for (uint point = THREAD; point < GROUP_ROWS * columns; point += THREADS) {
        uint row = point / columns, column = first_band * 8 / lanes + point % columns;
        if (row_at(first_row + row) < 0 || column >= COLUMNS(part)) continue;
        vec2 totals = vec2(0);
        [[unroll]] for (uint piece = 0; piece < SPLIT * PIECES; piece++) {
            uint at = partial_index(row, point % columns * lanes, piece);
            totals += vec2(partials[at], partials[at + lanes - 1]);
        }
        store(part, results(part, row_at(first_row + row), int(column), totals * get_scale(slot + row)));
    }
}

void main() {
    uint first_row = GROUP % ROW_GROUPS * GROUP_ROWS, group = GROUP / ROW_GROUPS;
    [[unroll]] for (uint part = 0; part < PARTS; part++) {
        if (group >= FIRST_GROUP(part) && group < FIRST_GROUP(part + 1)) {
            run(part, first_row, (group - FIRST_GROUP(part)) * GROUP_BANDS);
        }
    }
}
