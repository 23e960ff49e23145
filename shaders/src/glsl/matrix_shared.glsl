// The products of `matrix.glsl` on any device. Both operands pass through shared memory, since drivers
// may load a matrix from a buffer an element at a time. A turn takes CHUNK octets of each strip, while
// the next turn's are on their way. The order of a sum is free, so the strips' octets are interleaved.

// The rows of weights come first, then those of the input. A spare vector spreads them over the banks.
const uint LINE = 4 * CHUNK + 1, INPUTS_AT = GROUP_WIDTH * LINE, TURNS = 4 / CHUNK;

Strip strips[BANDS_EACH];
uvec4 carried[CARRIED];

#define own_band(next) (next * THREADS / 32 + THREAD / 32)
#define own_vector(next) (next * THREADS + THREAD)

void fetch_weights(const uint part, uint tile) {
    [[unroll]] for (uint next = 0; next < BANDS_EACH; next++) {
        strips[next] = strip_at(part, first_band + min(own_band(next), GROUP_WIDTH / 8 - 1), min(tile, TILES - 1), THREAD % 32);
    }
}

void fetch_inputs(uint turn) {
    const uint count = 4 * CHUNK * GROUP_ROWS;
    uint first = 16 * TILES * first_slot + min(turn, TILES * TURNS - 1) * count;
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        carried[next] = Early4(advance(workspace, VALUES_AT + 16 * (first + min(own_vector(next), count - 1)))).at[0];
    }
}

void share_weights(const uint part, const uint octet) {
    [[unroll]] for (uint next = 0; next < BANDS_EACH; next++) {
        f16vec2 scale = half_scaling(part, strips[next], octet / 2);
        uvec4 pairs = uvec4(weight_pairs(part, strips[next], scale, 2 * octet), weight_pairs(part, strips[next], scale, 2 * octet + 1));
        uint row = 8 * own_band(next) + THREAD % 32 / 4;
        if (4 * GROUP_WIDTH % THREADS == 0 || row < GROUP_WIDTH) pool[row * LINE + octet % CHUNK * 4 + THREAD % 4] = pairs;
    }
}

void share_inputs() {
    [[unroll]] for (uint next = 0; next < CARRIED; next++) {
        uint octet = own_vector(next) / (4 * GROUP_ROWS), row = own_vector(next) / 4 % GROUP_ROWS;
        if (octet < CHUNK) pool[INPUTS_AT + row * LINE + 4 * octet + THREAD % 4] = carried[next];
    }
}

void add_products(uint depth) {
    Left left[HIGH];
    [[unroll]] for (uint high = 0; high < HIGH; high++) {
        uint at = INPUTS_AT + (SUBGROUP_DOWN * HIGH + high) * M * LINE + depth;
        coopMatLoad(left[high], pool, at, LINE, gl_CooperativeMatrixLayoutRowMajor);
    }
    [[unroll]] for (uint wide = 0; wide < WIDE; wide++) {
        Right right;
        coopMatLoad(right, pool, (SUBGROUP_ACROSS * WIDE + wide) * N * LINE + depth, LINE, gl_CooperativeMatrixLayoutColumnMajor);
        [[unroll]] for (uint high = 0; high < HIGH; high++) sums[high][wide] = coopMatMulAdd(left[high], right, sums[high][wide]);
    }
}

void multiply(const uint part) {
    fetch_weights(part, FIRST_TILE);
    fetch_inputs(FIRST_TILE * TURNS);
    clear();
    [[dont_unroll]] for (uint turn = FIRST_TILE * TURNS; turn < END_TILE * TURNS; turn++) {
        barrier();
        [[unroll]] for (uint octet = 0; octet < 4; octet++) if (turn % TURNS == octet / CHUNK) share_weights(part, octet);
        share_inputs();
        if (turn % TURNS == TURNS - 1) fetch_weights(part, turn / TURNS + 1);
        fetch_inputs(turn + 1);
        barrier();
        [[dont_unroll]] for (uint step = 0; step < 32 * CHUNK / K; step += SPLIT) add_products((step + SLICE) * K / 8);
    }
}
