// The products of `matrix.glsl` where operands can be filled in registers. A thread's strip is its
// share of eight right operands, a quad for each, so weights never pass through shared memory.
// The input does if CHUNK is not 0: that many steps of it are loaded once for the workgroup.

const uint SPAN = ceiling(TILES, SPLIT);

// Two numbers in the low bits of 1024 are f16, with no conversion. The address is even: it only
// keeps the constant in a register, where one instruction can both mask and join.
#define raised(pair, mask) unpackFloat2x16((pair) & (mask) | 0x64006400u + (workspace.x & 1))

// As `scaling`, in f16.
f16vec2 half_scaling(const uint part, Strip strip, const uint group) {
    f16vec2 factors = unpackFloat2x16(factors_of(part, strip, LANE));
    if (SCALE_BYTES(part) == 0) return is_paired(part) && group == 1 ? factors.yy : factors;
    uint fields = fields_of(part, strip, LANE, group) ^ 0x80;
    precise f16vec2 whole = raised(fields & 0xff | fields << 8 & 0xff0000, ~0u) - f16vec2(1024 + 128, 1024);
    return factors * whole;
}

uvec2 weight_pairs(const uint part, Strip strip, f16vec2 scale, const uint quad) {
    if (is_float(part)) {
        uvec2 pairs = uvec2(low_word(strip, 2 * quad), low_word(strip, 2 * quad + 1));
        if (BRAIN(part) == 0) return pairs;
        vec4 values = amplified(part, strip, 0, quad);
        return uvec2(packHalf2x16(values.xz), packHalf2x16(values.yw));
    }
    // A byte's high nibble needs no shift: it is read as 16 times itself.
    const bool nibbles = BITS(part) == 4 && TABLE(part) == 0;
    const uint times = nibbles && quad % 2 == 1 ? 16 : 1;
    uint bytes = nibbles ? low_word(strip, quad / 2) : codes(part, strip, quad);
    uvec2 pairs;
    [[unroll]] for (uint next = 0; next < 2; next++) {
        f16vec2 both = raised(bytes >> 8 * next, nibbles ? 0x000f000fu * times : 0x00ff00ffu);
        precise f16vec2 centred = fma(both, f16vec2(1.0 / times), f16vec2(-float(1024 / times + OFFSET(part))));
        pairs[next] = packFloat2x16(MINIMUMS(part) == 1 ? fma(centred, scale.xx, -scale.yy) : centred * scale.xx);
    }
    return pairs;
}

Strip strips[WIDE], coming[WIDE];
f16vec2 scales[WIDE];
uvec2 right[WIDE];

void fetch_weights(const uint part, uint done) {
    uint band = first_band + SUBGROUP_ACROSS * WIDE, tile = min(SLICE * SPAN + min(done, SPAN - 1), TILES - 1);
    Cursor cursor = cursor_at(part, WHOLE_BANDS == 1 ? min(band, last_band + 1 - WIDE) : band, tile, LANE);
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        coming[wide] = WHOLE_BANDS == 1 ? load_strip(part, cursor, wide, 0) : strip_at(part, band + wide, tile, LANE);
    }
}

// Where this thread's operands of 16 rows start, at a tile of the depth.
uvec2 input_address(uint slot, uint tile) {
    return advance(workspace, VALUES_AT + 16 * (256 * (slot / 16 * TILES + min(tile, TILES - 1)) + LANE));
}

#if CHUNK > 0
// A chunk is in the order slice, rows, step. Each subgroup carries some of its operands.
const uint OPERANDS = SPLIT * DOWN * HIGH * CHUNK, SUBGROUPS = THREADS / 32;
uvec4 carried[CARRIED];
uint side = 0;

void fetch_chunk(uint done, const uint step) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        const bool even = OPERANDS % SUBGROUPS == 0 && CARRIED % CHUNK == 0;
        uint operand = min(SUBGROUP_INDEX * CARRIED + next, OPERANDS - 1);
        uint line = even ? SUBGROUP_INDEX * (CARRIED / CHUNK) + next / CHUNK : operand / CHUNK;
        uvec2 address = input_address(first_slot + line % (DOWN * HIGH) * 16, line / (DOWN * HIGH) * SPAN + done + step / 8);
        carried[next] = Early4(address).at[32 * (step % 8 + (even ? next : operand) % CHUNK)];
    }
}

// Shares the chunk that starts at `step`. All loads start together, since a wait for one is often
// a wait for all.
void share_chunk(const uint part, uint done, const uint step) {
    side ^= 1;
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint operand = SUBGROUP_INDEX * CARRIED + next;
        if (OPERANDS % SUBGROUPS == 0 || operand < OPERANDS) pool[32 * (side * OPERANDS + operand) + LANE] = carried[next];
    }
    if (step % 8 == 0) strips = coming;
    fetch_chunk(done, step + CHUNK);
    if (step % 8 == 0) fetch_weights(part, done + step / 8 + 1);
    barrier();
}

#define load_input(high, done, step) \
    pool[32 * (side * OPERANDS + ((SLICE * DOWN + SUBGROUP_DOWN) * HIGH + high) * CHUNK + (step) % CHUNK) + LANE]
#else
#define load_input(high, done, step) \
    Early4(input_address(first_slot + (SUBGROUP_DOWN * HIGH + high) * 16, SLICE * SPAN + done + (step) / 8)).at[(step) % 8 * 32]
#endif

// Makes the right operands of a step. Those of a slice past the depth are zero.
void decode(const uint part, uint done, const uint step) {
    if (CHUNK == 0 && step == 0) strips = coming;
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        if (!is_float(part) && step % (8 / GROUPS(part)) == 0) scales[wide] = half_scaling(part, strips[wide], step / 4);
        right[wide] = weight_pairs(part, strips[wide], scales[wide], step);
        if (TILES % SPLIT != 0 && SLICE * SPAN + done >= TILES) right[wide] = uvec2(0);
    }
}

// Each step's operands are ready before it starts, so that no barrier leaves the cores idle.
void multiply(const uint part) {
    fetch_weights(part, 0);
#if CHUNK > 0
    fetch_chunk(0, 0);
    share_chunk(part, 0, 0);
#endif
    uvec4 left[AHEAD][HIGH];
    [[unroll]] for (uint next = 0; next < AHEAD * HIGH; next++) left[next / HIGH][next % HIGH] = load_input(next % HIGH, 0, next / HIGH);
    decode(part, 0, 0);
    clear();
    [[dont_unroll]] for (uint done = 0; done < SPAN; done++) {
        if (CHUNK == 0 && done + 1 < SPAN) fetch_weights(part, done + 1);
        [[unroll]] for (uint step = 0; step < 8; step++) {
#if CHUNK > 0
            if ((step + 1) % CHUNK == 0) share_chunk(part, done, step + 1);
#endif
            [[unroll]] for (uint high = 0; high < HIGH; high++) {
                Left operand = left_operand(left[step % AHEAD][high]);
                [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
                    sums[high][wide] = coopMatMulAdd(operand, right_operand(right[wide]), sums[high][wide]);
                }
                left[step % AHEAD][high] = load_input(high, done, step + AHEAD);
            }
            decode(part, done + step / 7, (step + 1) % 8);
        }
    }
}
