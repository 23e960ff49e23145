// What generated expressions call, and the expressions themselves.

// Vulkan promises a sine only from -pi to pi. The first two terms of 2 pi have so few bits that
// their products are exact for angles up to millions.
float wrapped(float angle) {
    precise float turns = roundEven(angle * 0.15915494);
    precise float rest = angle - turns * 6.25 - turns * 0.033203125 + turns * 1.7817820e-5;
    return rest;
}

int to_i32(float value) {
    if (isnan(value)) return 0;
    return value >= 2147483648.0 ? 0x7fffffff : int(max(value, -2147483648.0));
}

// Conversions may round as the driver likes, so ties go to even by hand.
float without_bits(float value, const uint dropped) {
    uint bits = floatBitsToUint(value), mask = (1u << dropped) - 1;
    return isnan(value) ? value : uintBitsToFloat((bits + mask / 2 + (bits >> dropped & 1)) & ~mask);
}

float to_bf16(float value) {
    return without_bits(value, 16);
}

float to_f16(float value) {
    if (abs(value) >= 65520.0) return value * INFINITY;
    return abs(value) < 6.1035156e-5 ? roundEven(value * 16777216.0) / 16777216.0 : without_bits(value, 13);
}

// The results of this thread's row's reductions.
float reduced[MAX_REDUCTIONS];

// What one point of a kernel stores. It is computed apart from being stored, so that the loads of
// many points can be in flight together.
struct Results {
    int index[MAX_STORES];
    uint bits[MAX_STORES];
};

// vec4 reduction_values(const uint reduction, int row, int column): four neighbouring terms.
// Results results(const uint part, int row, int column, vec2 lanes)
// void store(const uint part, Results results)
// vec4 input_values(int row, int column) and float input_scale(int row), in a matmul.
#include "hooks"

// Fills `reduced` for a row that `team` threads share. All threads must call it.
void reduce_row(const uint nest, int row, const uint team) {
    [[unroll]] for (uint next = FIRST_REDUCTION(nest); next < FIRST_REDUCTION(nest + 1); next++) {
        const bool largest = LARGEST(next) == 1;
        const uint count = REDUCTION_LENGTH(next), batch = min(ceiling(count, 4 * team), 4);
        const vec4 identity = vec4(largest ? -INFINITY : 0.0);
        vec4 total = identity;
        for (uint start = 0; start < count; start += 4 * team * batch) {
            [[unroll]] for (uint step = 0; step < batch; step++) {
                uint quad = start / 4 + step * team + THREAD % team, column = 4 * quad;
                vec4 values = reduction_values(next, row, int(4 * min(quad, (count - 1) / 4)));
                values = mix(identity, values, lessThan(column + uvec4(0, 1, 2, 3), uvec4(count)));
                total = largest ? max(total, values) : total + values;
            }
        }
        float own = combine(largest, combine(largest, total.x, total.y), combine(largest, total.z, total.w));
        reduced[next - FIRST_REDUCTION(nest)] = across(team, largest, own);
    }
}
