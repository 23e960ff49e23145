// Reads packed weights, whose layout `layout.rs` describes. A crew of 32 threads reads one tile at
// a time, and `lane` is a thread's position in its crew.

struct Strip {
    uvec4 low[MAX_VECTORS];
    uvec2 high;
    uint scales;
    uint factors;
};

#define is_float(part) (BITS(part) > 8)
#define low_bits(part) (1u << findMSB(BITS(part)))
#define high_bits(part) (BITS(part) - low_bits(part))

// Integer products take a table's levels as signed bytes, and the others with 128 added.
#ifndef INTEGER
#define INTEGER 0
#endif

// All threads must call it, and pass a barrier, before they decode.
void prepare_levels() {
#ifdef LEVELS
    for (uint entry = THREAD; entry < 16 * PARTS; entry += THREADS) {
        levels[entry] = LEVEL_WORDS(entry / 4) >> entry % 4 * 8 & 0xff ^ INTEGER * 0x80;
    }
#endif
}

// The matrix that this workgroup reads. Parts of one layout share the code that reads it, so a
// function's `part` stands only for a layout, and these say the rest.
uvec2 matrix;
uint last_band;

void choose_matrix(uint part, uint expert) {
    matrix = advance(arguments[WEIGHTS(part)], expert * BANDS(part) * BAND_BYTES(part));
    last_band = BANDS(part) - 1;
}

// Where a thread's strip is. Those nearby are at constant distances, which loads add for free.
struct Cursor {
    uvec2 low, high, scales, factors;
};

// Short fields are loaded as the word that holds them. Widening one would wait for its load.
#define word_of(index, bytes) ((bytes) == 4 ? (index) * 4 : (index) * (bytes) / 4 * 4)
#define field_of(word, index, bytes) ((word) >> (index) * (bytes) % 4 * 8)

Cursor cursor_at(const uint part, uint band, uint tile, uint lane) {
    uint start = min(band, last_band) * BAND_BYTES(part), codes = start + tile * 128 * BITS(part);
    uint block = BLOCK(part) == 32 ? tile * 32 + lane : tile / 2 * 8 + lane / 4;
    return Cursor(
        advance(matrix, codes + lane * 4 * min(low_bits(part), 4)),
        advance(matrix, codes + 128 * low_bits(part) + lane * 4 * high_bits(part)),
        advance(matrix, start + SCALES_AT(part) + word_of(tile * 32 + lane, SCALE_BYTES(part))),
        advance(matrix, start + FACTORS_AT(part) + (GAINS(part) == 1 ? lane / 4 * 4 : word_of(block, FACTOR_BYTES(part))))
    );
}

// The strip that is `bands` and `tiles` past a cursor. With any `tiles`, the cursor's must be even.
Strip load_strip(const uint part, Cursor cursor, const uint bands, const uint tiles) {
    Strip strip;
    const uint low = low_bits(part), start = bands * BAND_BYTES(part), codes = start + tiles * 128 * BITS(part);
    if (low == 2) strip.low[0].xy = Early2(cursor.low).at[codes / 8];
    [[unroll]] for (uint next = 0; next < MAX_VECTORS; next++) {
        if (next < low / 4) strip.low[next] = Early4(cursor.low).at[codes / 16 + next * 32];
    }
    if (high_bits(part) == 1) strip.high.x = Early(cursor.high).at[codes / 4];
    if (high_bits(part) == 2) strip.high = Early2(cursor.high).at[codes / 8];
    const uint blocks = BLOCK(part) == 32 ? tiles * 32 : tiles / 2 * 8;
    if (SCALE_BYTES(part) > 0) strip.scales = Early(cursor.scales).at[start / 4 + tiles * 8 * SCALE_BYTES(part)];
    if (FACTOR_BYTES(part) + GAINS(part) > 0) strip.factors = Early(cursor.factors).at[(start + blocks * FACTOR_BYTES(part)) / 4];
    return strip;
}

#define strip_at(part, band, tile, lane) load_strip(part, cursor_at(part, band, tile, lane), 0, 0)

#define is_paired(part) (BLOCK(part) == 32 && GROUPS(part) == 2)

// A block's two factors, as f16, and in the low bytes a group's scale and minimum.
#define factors_of(part, strip, lane) field_of(strip.factors, BLOCK(part) == 32 ? lane : lane / 4, FACTOR_BYTES(part))
#define fields_of(part, strip, lane, group) \
    (field_of(strip.scales, lane, SCALE_BYTES(part)) >> (group) % GROUPS(part) * (1 + MINIMUMS(part)) * 8)

// The scale and the minimum of the half of a strip that `group` names. A weight is
// `scale * (code - OFFSET) - minimum`.
vec2 scaling(const uint part, Strip strip, uint lane, const uint group) {
    vec2 factors = unpackHalf2x16(factors_of(part, strip, lane));
    if (is_paired(part)) return vec2(factors[group], 0.0);
    if (SCALE_BYTES(part) > 0) {
        uint fields = fields_of(part, strip, lane, group);
        factors.x *= float(int(fields << 24) >> 24);
        if (MINIMUMS(part) == 1) factors.y *= float(fields >> 8 & 0xff);
    }
    return vec2(factors.x, MINIMUMS(part) == 1 ? factors.y : 0.0);
}

uint low_word(Strip strip, const uint word) {
    return strip.low[word / 4 % MAX_VECTORS][word % 4];
}

// The codes of weights `4 * quad` to `4 * quad + 3`, a byte each.
uint codes(const uint part, Strip strip, const uint quad) {
    const uint low = low_bits(part), high = high_bits(part);
    uint bytes = low_word(strip, quad * low / 8) >> quad * low % 8 & 0x01010101u * ((1u << low) - 1);
    if (high > 0) {
        // One shift, where Mesa would keep two.
        uint word = strip.high[quad * high / 8], at = quad * high % 8;
        bytes |= (at < low ? word << low - at : word >> at - low) & 0x01010101u * ((1u << high) - 1) << low;
    }
#ifdef LEVELS
    if (TABLE(part) == 1) {
        uvec4 entry = 16 * part + uvec4(bytes & 0xff, bitfieldExtract(bytes, 8, 8), bitfieldExtract(bytes, 16, 8), bytes >> 24);
        bytes = levels[entry.x] + levels[entry.y] * 0x100 + levels[entry.z] * 0x10000 + levels[entry.w] * 0x1000000;
    }
#endif
    return bytes;
}

// Those weights, where they have no codes.
vec4 floats(const uint part, Strip strip, const uint quad) {
    if (BITS(part) == 32) return uintBitsToFloat(strip.low[quad % MAX_VECTORS]);
    uvec2 pairs = uvec2(low_word(strip, 2 * quad), low_word(strip, 2 * quad + 1));
    if (BRAIN(part) == 1) return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xffff0000u));
    return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y)).xzyw;
}

// Those weights, in any layout.
vec4 decoded(const uint part, Strip strip, uint lane, const uint quad) {
    if (is_float(part)) return floats(part, strip, quad);
    // A code in the low bits of 2^23 is a float, with no conversion.
    vec4 raised = uintBitsToFloat(uvec4(codes(part, strip, quad)) >> uvec4(0, 8, 16, 24) & 0xffu | 0x4b000000u);
    precise vec4 centred = raised - float(0x800000 + OFFSET(part));
    vec2 scale = scaling(part, strip, lane, quad / 4);
    return MINIMUMS(part) == 1 ? centred * scale.x - scale.y : centred * scale.x;
}

// The power of two that brings a row of bf16 or f32 weights into the range of f16.
float gain(const uint part, uint row) {
    return GAINS(part) == 1 ? Floats(cursor_at(part, row / 8, 0, row % 8 * 4).factors).at[0] : 1.0;
}
