// Decodes weights in f16 arithmetic, for cooperative matrices. The pairs of a quad are its weights 0
// and 2, then 1 and 3.

// Two numbers in the low bits of a power of two are f16, with no conversion. The address is even: it
// only keeps the constant in a register, where one instruction can both mask and join.
#define raised(pair, mask, power) unpackFloat2x16((pair) & (mask) | packHalf2x16(vec2(power)) + (workspace.x & 1))

// As `scaling`, in f16.
f16vec2 half_scaling(const uint part, Strip strip, const uint group) {
    f16vec2 factors = unpackFloat2x16(factors_of(part, strip, THREAD % 32));
    if (SCALE_BYTES(part) == 0) return is_paired(part) && group == 1 ? factors.yy : factors;
    uint fields = fields_of(part, strip, THREAD % 32, group) ^ 0x80;
    precise f16vec2 whole = raised(fields & 0xff | fields << 8 & 0xff0000, ~0u, 1024) - f16vec2(1024 + 128, 1024);
    return factors * whole;
}

uvec2 weight_pairs(const uint part, Strip strip, f16vec2 scale, const uint quad) {
    if (is_float(part)) {
        if (GAINS(part) == 0) return uvec2(low_word(strip, 2 * quad), low_word(strip, 2 * quad + 1));
        vec4 values = floats(part, strip, quad) * uintBitsToFloat(strip.factors);
        return uvec2(packHalf2x16(values.xz), packHalf2x16(values.yw));
    }
    // A byte's high nibble needs no shift: it is where 64 has its units.
    const bool nibbles = BITS(part) == 4 && TABLE(part) == 0;
    const uint times = nibbles && quad % 2 == 1 ? 16 : 1;
    uint bytes = nibbles ? low_word(strip, quad / 2) : codes(part, strip, quad);
    uvec2 pairs;
    [[unroll]] for (uint next = 0; next < 2; next++) {
        f16vec2 both = raised(bytes >> 8 * next, nibbles ? 0x000f000fu * times : 0x00ff00ffu, 1024 / times);
        precise f16vec2 centred = both - f16vec2(1024 / times + OFFSET(part));
        pairs[next] = packFloat2x16(MINIMUMS(part) == 1 ? fma(centred, scale.xx, -scale.yy) : centred * scale.xx);
    }
    return pairs;
}
