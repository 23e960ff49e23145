// The products of `matrix.glsl` where operands can be filled in registers. A thread's strip is its
// share of eight right operands, a quad for each, so weights never pass through shared memory.
// The input is loaded CHUNK steps at a time: with STAGED once for the workgroup, else by each subgroup.
// Slices take turns at the tiles of the depth, so that together they read long runs of memory.

Strip strips[WIDE], coming[WIDE];
f16vec2 scales[WIDE];
Left left[HIGH];
Right right[WIDE];

void fetch_weights(const uint part, uint turn) {
    uint band = first_band + SUBGROUP_ACROSS * WIDE, tile = min(turn + SLICE, TILES - 1);
    Cursor cursor = cursor_at(part, WHOLE_BANDS == 1 ? min(band, last_band + 1 - WIDE) : band, tile, LANE);
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        coming[wide] = WHOLE_BANDS == 1 ? load_strip(part, cursor, wide, 0) : strip_at(part, band + wide, tile, LANE);
    }
}

// Where this thread's operands of 16 rows start, at a tile of the depth.
uvec2 input_address(uint slot, uint tile) {
    return advance(workspace, VALUES_AT + 16 * (256 * (slot / 16 * TILES + min(tile, TILES - 1)) + LANE));
}

#if STAGED
// A chunk is in the order slice, rows, step. Each subgroup carries some of its operands.
const uint OPERANDS = SPLIT * DOWN * HIGH * CHUNK, SUBGROUPS = THREADS / 32;
uvec4 carried[CARRIED];
uint side = 0;

void fetch_inputs(uint turn, const uint step) {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        const bool even = OPERANDS % SUBGROUPS == 0 && CARRIED % CHUNK == 0;
        uint operand = min(SUBGROUP_INDEX * CARRIED + next, OPERANDS - 1);
        uint line = even ? SUBGROUP_INDEX * (CARRIED / CHUNK) + next / CHUNK : operand / CHUNK;
        uvec2 address = input_address(first_slot + line % (DOWN * HIGH) * 16, turn + step / 8 * SPLIT + line / (DOWN * HIGH));
        carried[next] = Early4(address).at[32 * (step % 8 + (even ? next : operand) % CHUNK)];
    }
}

void share_inputs() {
    side ^= 1;
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint operand = SUBGROUP_INDEX * CARRIED + next;
        if (OPERANDS % SUBGROUPS == 0 || operand < OPERANDS) pool[32 * (side * OPERANDS + operand) + LANE] = carried[next];
    }
}

#define input_at(high, step) pool[32 * (side * OPERANDS + ((SLICE * DOWN + SUBGROUP_DOWN) * HIGH + high) * CHUNK + step % CHUNK) + LANE]
#else
uvec4 carried[HIGH][CHUNK];

void fetch_inputs(uint turn, const uint step) {
    [[unroll]] for (uint next = 0; next < HIGH * CHUNK; next++) {
        uvec2 address = input_address(first_slot + (SUBGROUP_DOWN * HIGH + next % HIGH) * 16, turn + SLICE);
        carried[next % HIGH][next / HIGH] = Early4(address).at[32 * (step + next / HIGH)];
    }
}

#define share_inputs()
#define input_at(high, step) carried[high][step % CHUNK]
#endif

// Starts the chunk at `step`, and asks for the next. All loads start together, since a wait for one
// is often a wait for all. None is skipped at the end, since a branch would keep the driver from
// mixing them with the products.
void start_chunk(const uint part, uint turn, const uint step) {
    // A long strip is fetched again for each chunk, and the driver keeps the loads that it reads.
    const bool piecewise = BITS(part) >= 8 && BITS(part) * CHUNK >= 32, weights = step == 0 || piecewise;
    share_inputs();
    if (weights) strips = coming;
    if (STAGED == 1) barrier();
    fetch_inputs(turn, step + STAGED * CHUNK);
    if (weights) fetch_weights(part, turn + (piecewise ? step + CHUNK : 8) / 8 * SPLIT);
    // It keeps the driver from putting the loads off.
    if (STAGED == 0) controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, 0, 0);
}

// Makes the right operands of a step. Those of a slice past the depth are zero.
void decode(const uint part, uint turn, const uint step) {
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        if (!is_float(part) && step % (8 / GROUPS(part)) == 0) scales[wide] = half_scaling(part, strips[wide], step / 4);
        uvec2 pairs = weight_pairs(part, strips[wide], scales[wide], step);
        right[wide] = right_operand(TILES % SPLIT != 0 && turn + SLICE >= TILES ? uvec2(0) : pairs);
    }
}

void add_products(const uint high) {
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) sums[high][wide] = coopMatMulAdd(left[high], right[wide], sums[high][wide]);
}

// Products are one step behind their operands, so that no barrier leaves the cores idle.
void multiply(const uint part) {
    fetch_weights(part, FIRST_TILE);
    if (STAGED == 1) fetch_inputs(FIRST_TILE, 0);
    clear();
    [[unroll]] for (uint high = 0; high < HIGH; high++) left[high] = left_operand(uvec4(0));
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) right[wide] = right_operand(uvec2(0));
    [[dont_unroll]] for (uint turn = FIRST_TILE; turn < END_TILE; turn += SPLIT) {
        [[unroll]] for (uint step = 0; step < 8; step++) {
            if (step % CHUNK == 0) start_chunk(part, turn, step);
            [[unroll]] for (uint high = 0; high < HIGH; high++) {
                add_products(high);
                left[high] = left_operand(input_at(high, step));
            }
            decode(part, turn, step);
        }
    }
    [[unroll]] for (uint high = 0; high < HIGH; high++) add_products(high);
}
