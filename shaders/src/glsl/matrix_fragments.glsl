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
    // A code in the low bits of 1024 is an f16, with no conversion.
    uint bytes = codes(part, strip, quad);
    uvec2 pairs = uvec2(bytes, bytes >> 8) & 0x00ff00ffu | 0x64006400u;
    [[unroll]] for (uint next = 0; next < 2; next++) {
        precise f16vec2 centred = unpackFloat2x16(pairs[next]) - float16_t(1024 + OFFSET(part));
        pairs[next] = packFloat2x16(MINIMUMS(part) == 1 ? fma(centred, scale.xx, scale.yy) : centred * scale.xx);
    }
    return pairs;
}

// Where the operands of 16 rows start, for this thread.
uvec2 input_address(uint row, uint tile) {
    return advance(workspace, VALUES_AT + 16 * (256 * (row / 16 * TILES + min(tile, TILES - 1)) + gl_SubgroupInvocationID));
}

#if CHUNK > 0
// A chunk is in the order slice, rows, step. Subgroups take its operands in turn.
const uint OPERANDS = SPLIT * DOWN * HIGH * CHUNK, SUBGROUPS = THREADS / 32, CARRIED = ceiling(OPERANDS, SUBGROUPS);
uvec4 carried[CARRIED];

void fetch_chunk(uint first_row, uint done, uint first_step) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint operand = min(gl_SubgroupID * CARRIED + next, OPERANDS - 1), line = operand / CHUNK;
        uvec2 address = input_address(first_row + line % (DOWN * HIGH) * 16, line / (DOWN * HIGH) * SPAN + done);
        carried[next] = Words4(address).at[32 * (first_step + operand % CHUNK)];
    }
}

void share_chunk(uint side) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint operand = gl_SubgroupID * CARRIED + next;
        if (OPERANDS % SUBGROUPS == 0 || operand < OPERANDS) pool[32 * (side * OPERANDS + operand) + gl_SubgroupInvocationID] = carried[next];
    }
    barrier();
}
#endif

void multiply(const uint part, uint first_row, uint first_band) {
    uint lane = gl_SubgroupInvocationID, first_tile = SLICE * SPAN, own_row = first_row + SUBGROUP_DOWN * HIGH * 16;
    first_band += SUBGROUP_ACROSS * WIDE;
    Strip coming[WIDE];
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        coming[wide] = load_strip(part, band_address(part, first_band + wide), min(first_tile, TILES - 1), lane);
    }
#if CHUNK > 0
    uint side = 0;
    fetch_chunk(first_row, 0, 0);
#else
    uvec4 ahead[AHEAD][HIGH];
    [[unroll]] for (uint next = 0; next < AHEAD * HIGH; next++) {
        ahead[next / HIGH][next % HIGH] = Words4(input_address(own_row + next % HIGH * 16, first_tile)).at[next / HIGH * 32];
    }
#endif
    [[dont_unroll]] for (uint done = 0; done < SPAN; done++) {
        uint tile = first_tile + done;
        Strip strips[WIDE] = coming;
        [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
            if (done + 1 < SPAN) coming[wide] = load_strip(part, band_address(part, first_band + wide), min(tile + 1, TILES - 1), lane);
        }
        f16vec2 scales[WIDE];
        [[unroll]] for (uint step = 0; step < 8; step++) {
            Left left[HIGH];
#if CHUNK > 0
            if (step % CHUNK == 0) {
                side ^= 1;
                share_chunk(side);
                fetch_chunk(first_row, done + (step + CHUNK) / 8, (step + CHUNK) % 8);
            }
            [[unroll]] for (uint high = 0; high < HIGH; high++) {
                uint operand = ((SLICE * DOWN + SUBGROUP_DOWN) * HIGH + high) * CHUNK + step % CHUNK;
                left[high] = left_operand(pool[32 * (side * OPERANDS + operand) + lane]);
            }
#else
            [[unroll]] for (uint high = 0; high < HIGH; high++) {
                left[high] = left_operand(ahead[step % AHEAD][high]);
                uvec2 address = input_address(own_row + high * 16, tile + (step + AHEAD) / 8);
                ahead[step % AHEAD][high] = Words4(address).at[(step + AHEAD) % 8 * 32];
            }
#endif
            if (TILES % SPLIT != 0 && tile >= TILES) continue;
            [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
                if (!is_float(part) && step % (8 / GROUPS(part)) == 0) {
                    scales[wide] = f16vec2(scaling(part, strips[wide], lane, step / 4) * vec2(1, -1));
                }
                Right right = right_operand(weight_pairs(part, strips[wide], scales[wide], step));
                [[unroll]] for (uint high = 0; high < HIGH; high++) {
                    sums[high][wide] = coopMatMulAdd(left[high], right, sums[high][wide]);
                }
            }
        }
    }
}
