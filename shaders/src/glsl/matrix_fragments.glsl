// The products of `matrix.glsl` where operands can be filled in registers. A thread's strip is its
// share of eight right operands, a quad for each, so weights never pass through shared memory.
// The input does if CHUNK is not 0: that many steps of it are loaded once for the workgroup.

const uint SPAN = ceiling(TILES, SPLIT);

uvec2 weight_pairs(const uint part, Strip strip, f16vec2 scale, const uint quad) {
    if (is_float(part)) {
        uvec2 pairs = uvec2(low_word(strip, 2 * quad), low_word(strip, 2 * quad + 1));
        if (BRAIN(part) == 0) return pairs;
        vec4 values = amplified(part, strip, 0, quad);
        return uvec2(packHalf2x16(values.xz), packHalf2x16(values.yw));
    }
    // A code in the low bits of 1024 is an f16, with no conversion. The address is even: it only
    // keeps the constant in a register, where one instruction can both mask and join.
    uint bytes = codes(part, strip, quad), raise = 0x64006400u + (workspace.x & 1);
    uvec2 pairs = uvec2(bytes, bytes >> 8) & 0x00ff00ffu | raise;
    [[unroll]] for (uint next = 0; next < 2; next++) {
        precise f16vec2 centred = unpackFloat2x16(pairs[next]) - float16_t(1024 + OFFSET(part));
        pairs[next] = packFloat2x16(MINIMUMS(part) == 1 ? fma(centred, scale.xx, scale.yy) : centred * scale.xx);
    }
    return pairs;
}

// Where this thread's operands of 16 rows start, at a tile of the depth.
uvec2 input_address(uint slot, uint tile) {
    return advance(workspace, VALUES_AT + 16 * (256 * (slot / 16 * TILES + min(tile, TILES - 1)) + LANE));
}

#if CHUNK > 0
// A chunk is in the order slice, rows, step. Each subgroup carries some of its operands.
const uint OPERANDS = SPLIT * DOWN * HIGH * CHUNK, SUBGROUPS = THREADS / 32, CARRIED = ceiling(OPERANDS, SUBGROUPS);
uvec4 carried[CARRIED];
uint side = 0;

void fetch_chunk(uint done, const uint step) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        const bool even = OPERANDS % SUBGROUPS == 0 && CARRIED % CHUNK == 0;
        uint operand = min(SUBGROUP_INDEX * CARRIED + next, OPERANDS - 1);
        uint line = even ? SUBGROUP_INDEX * (CARRIED / CHUNK) + next / CHUNK : operand / CHUNK;
        uvec2 address = input_address(first_slot + line % (DOWN * HIGH) * 16, line / (DOWN * HIGH) * SPAN + done + step / 8);
        carried[next] = Words4(address).at[32 * (step % 8 + (even ? next : operand) % CHUNK)];
    }
}

// Shares the chunk that starts at `step`. The next is asked for before the barrier, or the driver
// would put that off until it is needed.
void share_chunk(uint done, const uint step) {
    side ^= 1;
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint operand = SUBGROUP_INDEX * CARRIED + next;
        if (OPERANDS % SUBGROUPS == 0 || operand < OPERANDS) pool[32 * (side * OPERANDS + operand) + LANE] = carried[next];
    }
    fetch_chunk(done, step + CHUNK);
    barrier();
}

#define AHEAD_STEPS 1
#define load_input(high, done, step) \
    pool[32 * (side * OPERANDS + ((SLICE * DOWN + SUBGROUP_DOWN) * HIGH + high) * CHUNK + (step) % CHUNK) + LANE]
#else
#define AHEAD_STEPS AHEAD
#define load_input(high, done, step) \
    Words4(input_address(first_slot + (SUBGROUP_DOWN * HIGH + high) * 16, SLICE * SPAN + done + (step) / 8)).at[(step) % 8 * 32]
#endif

Strip strips[WIDE], coming[WIDE];
f16vec2 scales[WIDE];
uvec2 right[WIDE];

void fetch_weights(const uint part, uint done) {
    uint band = first_band + SUBGROUP_ACROSS * WIDE, tile = min(SLICE * SPAN + done, TILES - 1);
    Cursor cursor = cursor_at(part, WHOLE_BANDS == 1 ? min(band, last_band + 1 - WIDE) : band, tile, LANE);
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        coming[wide] = WHOLE_BANDS == 1 ? load_strip(part, cursor, wide, 0) : strip_at(part, band + wide, tile, LANE);
    }
}

// Makes the right operands of a step. Those of a slice past the depth are zero.
void decode(const uint part, uint done, const uint step) {
    if (step == 0) strips = coming;
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        if (!is_float(part) && step % (8 / GROUPS(part)) == 0) {
            scales[wide] = unpackFloat2x16(packHalf2x16(scaling(part, strips[wide], LANE, step / 4) * vec2(1, -1)));
        }
        right[wide] = weight_pairs(part, strips[wide], scales[wide], step);
        if (TILES % SPLIT != 0 && SLICE * SPAN + done >= TILES) right[wide] = uvec2(0);
    }
}

// Each step's operands are ready before it starts, so that no barrier leaves the cores idle.
void multiply(const uint part) {
    fetch_weights(part, 0);
#if CHUNK > 0
    fetch_chunk(0, 0);
    share_chunk(0, 0);
#endif
    uvec4 left[AHEAD_STEPS][HIGH];
    [[unroll]] for (uint next = 0; next < AHEAD_STEPS * HIGH; next++) left[next / HIGH][next % HIGH] = load_input(next % HIGH, 0, next / HIGH);
    decode(part, 0, 0);
    clear();
    [[dont_unroll]] for (uint done = 0; done < SPAN; done++) {
        if (done + 1 < SPAN) fetch_weights(part, done + 1);
        [[unroll]] for (uint step = 0; step < 8; step++) {
#if CHUNK > 0
            if ((step + 1) % CHUNK == 0) share_chunk(done, step + 1);
#endif
            [[unroll]] for (uint high = 0; high < HIGH; high++) {
                Left operand = left_operand(left[step % AHEAD_STEPS][high]);
                [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
                    sums[high][wide] = coopMatMulAdd(operand, right_operand(right[wide]), sums[high][wide]);
                }
                left[step % AHEAD_STEPS][high] = load_input(high, done, step + AHEAD_STEPS);
            }
            decode(part, done + step / 7, (step + 1) % 8);
        }
    }
}
