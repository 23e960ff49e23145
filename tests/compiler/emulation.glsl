// Subgroups of any size, and NVIDIA's `mma` instruction, through shared memory. It is for lavapipe
// alone, where a barrier only lets the other threads run until their next one, wherever that is.

#define ME gl_LocalInvocationID.x

// The words that each thread offers: more than one only in a shader with matrices.
shared uint posted[POSTED][THREADS];
// Which subgroups stand at one of the shader's own barriers.
shared bool waiting[THREADS / SUBGROUP];

#define posting(waits, statement) barrier(); waiting[ME / SUBGROUP] = waits; statement; barrier()

float subgroup_shuffle(float value, uint distance) {
    posting(false, posted[0][ME] = floatBitsToUint(value));
    return uintBitsToFloat(posted[0][ME ^ distance % SUBGROUP]);
}

void workgroup_barrier() {
    for (bool all_here = false; !all_here;) {
        posting(true, all_here = true);
        for (uint other = 0; other < THREADS / SUBGROUP; other++) all_here = all_here && waiting[other];
    }
}

#if POSTED > 1
#define Left float16_t[8]
#define Right f16vec4
#define Sums vec4

// A thread's sums are two columns of two rows, as `matrices.glsl` says.
#define place(sum, stride) ((ME % 32 / 4 + sum / 2 * 8) * (stride) + ME % 4 * 2 + sum % 2)

void post(Left left, Right right) {
    for (uint pair = 0; pair < 4; pair++) posted[pair][ME] = packFloat2x16(f16vec2(left[2 * pair], left[2 * pair + 1]));
    posted[4][ME] = packFloat2x16(right.xy);
    posted[5][ME] = packFloat2x16(right.zw);
}

Sums multiply_add(Left left, Right right, Sums sums) {
    posting(false, post(left, right));
    [[dont_unroll]] for (uint next = 0; next < 32; next++) {
        uint sum = next / 8, pair = next / 4 % 2, quarter = next % 4, column = ME % 4 * 2 + sum % 2;
        uint a = posted[sum / 2 * 2 + pair][ME / 4 * 4 + quarter], b = posted[4 + pair][ME / 32 * 32 + 4 * column + quarter];
        sums[sum] += dot(unpackHalf2x16(a), unpackHalf2x16(b));
    }
    return sums;
}

#define each_sum for (uint sum = 0; sum < 4; sum++)
#define store_quads(sums, quads, at, stride, order) each_sum quads[(at) + place(sum, 4 * stride) / 4][place(sum, 4 * stride) % 4] = floatBitsToUint(sums[sum])
#define coopMatStore(sums, floats, at, stride, order) each_sum floats[(at) + place(sum, stride)] = sums[sum]
#define coopMatLoad(sums, floats, at, stride, order) each_sum sums[sum] = floats[(at) + place(sum, stride)]
#define coopMatMulAdd multiply_add
#endif
