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

// All threads must call it, and pass a barrier, before they decode.
void prepare_levels() {
#ifdef LEVELS
    for (uint entry = THREAD; entry < 16 * PARTS; entry += THREADS) {
        levels[entry] = LEVEL_WORDS(entry / 4) >> entry % 4 * 8 & 0xff;
    }
#endif
}

// Which of a part's matrices this workgroup reads.
uint expert = 0;

uvec2 band_address(const uint part, uint band) {
    return advance(arguments[WEIGHTS(part)], (expert * BANDS(part) + min(band, BANDS(part) - 1)) * BAND_BYTES(part));
}

// Where a thread's factors are among those of its tile.
#define factor_lane(part, lane) (BLOCK(part) == 32 ? lane : lane / 4)

Strip load_strip(const uint part, uvec2 band, uint tile, uint lane) {
    Strip strip;
    const uint low = low_bits(part), high = high_bits(part);
    if (low == 2) strip.low[0].xy = Words2(band).at[tile * 16 * BITS(part) + lane];
    [[unroll]] for (uint next = 0; next < low / 4; next++) {
        strip.low[next] = Words4(band).at[tile * 8 * BITS(part) + next * 32 + lane];
    }
    if (high == 1) strip.high.x = Words(band).at[tile * 32 * BITS(part) + 32 * low + lane];
    if (high == 2) strip.high = Words2(band).at[tile * 16 * BITS(part) + 16 * low + lane];
    if (BRAIN(part) == 1) strip.factors = Words(band).at[FACTORS_AT(part) / 4 + lane / 4];
    if (is_float(part)) return strip;

    const uint scale = SCALE_BYTES(part), factor = FACTOR_BYTES(part);
    if (scale > 0) strip.scales = Words(band).at[SCALES_AT(part) / 4 + tile * 8 * scale + lane * scale / 4];
    uint before = BLOCK(part) == 32 ? tile * 8 * factor : tile / 2 * 2 * factor;
    strip.factors = Words(band).at[FACTORS_AT(part) / 4 + before + factor_lane(part, lane) * factor / 4];
    return strip;
}

// The scale and the minimum of the half of a strip that `group` names. A weight is
// `scale * (code - OFFSET) - minimum`.
vec2 scaling(const uint part, Strip strip, uint lane, const uint group) {
    vec2 factors = unpackHalf2x16(strip.factors >> factor_lane(part, lane) * FACTOR_BYTES(part) % 4 * 8);
    if (SCALE_BYTES(part) > 0) {
        int at = int(lane * SCALE_BYTES(part) % 4 + group % GROUPS(part) * (1 + MINIMUMS(part))) * 8;
        factors.x *= float(bitfieldExtract(int(strip.scales), at, 8));
        if (MINIMUMS(part) == 1) factors.y *= float(bitfieldExtract(strip.scales, at + 8, 8));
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
        bytes |= (strip.high[quad * high / 8] >> quad * high % 8 & 0x01010101u * ((1u << high) - 1)) << low;
    }
#ifdef LEVELS
    if (TABLE(part) == 1) {
        uvec4 entry = 16 * part + (uvec4(bytes) >> uvec4(0, 8, 16, 24) & 15u);
        bytes = levels[entry.x] | levels[entry.y] << 8 | levels[entry.z] << 16 | levels[entry.w] << 24;
    }
#endif
    return bytes;
}

// Those weights themselves.
vec4 decoded(const uint part, Strip strip, uint lane, const uint quad) {
    if (BITS(part) == 32) return uintBitsToFloat(strip.low[quad % MAX_VECTORS]);
    if (is_float(part)) {
        uvec2 pairs = uvec2(low_word(strip, 2 * quad), low_word(strip, 2 * quad + 1));
        if (BRAIN(part) == 1) return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xffff0000u));
        return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y)).xzyw;
    }
    // A code in the low bits of 2^23 is a float, with no conversion.
    vec4 raised = uintBitsToFloat(uvec4(codes(part, strip, quad)) >> uvec4(0, 8, 16, 24) & 0xffu | 0x4b000000u);
    precise vec4 centred = raised - float(0x800000 + OFFSET(part));
    vec2 scale = scaling(part, strip, lane, quad / 4);
    return MINIMUMS(part) == 1 ? centred * scale.x - scale.y : centred * scale.x;
}

// The power of two that brings a row of bf16 weights into the range of f16.
float gain(const uint part, uint row) {
    return BRAIN(part) == 1 ? Floats(band_address(part, row / 8)).at[FACTORS_AT(part) / 4 + row % 8] : 1.0;
}

// A quad of weights times that gain.
vec4 amplified(const uint part, Strip strip, uint lane, const uint quad) {
    return decoded(part, strip, lane, quad) * (BRAIN(part) == 1 ? uintBitsToFloat(strip.factors) : 1.0);
}
