// The start of every shader: its buffers, its place in the dispatch, and sums across threads.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_KHR_memory_scope_semantics : require
#if SUBGROUP > 1
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

layout(local_size_x = THREADS) in;

layout(push_constant) uniform Addresses {
    uvec2 lengths;
    uvec2 workspace;
    uvec2 counters;
    uvec2 arguments[13];
#if CHAINED
    uvec2 progress;
    uvec2 alarm;
    uint turn;
#endif
};

#define VIEW(Name, Element, bytes, access) \
    layout(buffer_reference, std430, buffer_reference_align = bytes) access buffer Name { Element at[]; }

// No kernel reads through these what it writes. In a chain, others write them while it runs.
#if CHAINED
#define IN restrict coherent
#define OUT restrict coherent
#else
#define IN restrict readonly
#define OUT restrict writeonly
#endif
VIEW(Floats, float, 4, IN);
VIEW(Floats4, vec4, 16, IN);
VIEW(Halves, float16_t, 2, IN);
VIEW(Shorts, uint16_t, 2, IN);
VIEW(Ints, int, 4, IN);
VIEW(Words, uint, 4, IN);
VIEW(Words2, uvec2, 8, IN);
VIEW(Words4, uvec4, 16, IN);
VIEW(OutFloats, float, 4, OUT);
VIEW(OutFloats4, vec4, 16, OUT);
VIEW(OutHalves, float16_t, 2, OUT);
VIEW(OutShorts, uint16_t, 2, OUT);
VIEW(OutWords, uint, 4, OUT);
VIEW(OutWords2, uvec2, 8, OUT);
VIEW(OutWords4, uvec4, 16, OUT);
VIEW(Lengths, uint, 4, restrict readonly);

// For what is asked for long before its use. Drivers are quick to put off a `readonly` load.
VIEW(Early, uint, 4, restrict);
VIEW(Early2, uvec2, 8, restrict);
VIEW(Early4, uvec4, 16, restrict);
// For what the workgroups of one dispatch tell each other.
VIEW(Exchange, float, 4, coherent);
VIEW(Counters, uint, 4, coherent);

#include "shared"

#if SUBGROUP > 1
#define THREAD (gl_SubgroupID % (THREADS / SUBGROUP) * SUBGROUP + gl_SubgroupInvocationID % SUBGROUP)
#define swap(value, distance) subgroupShuffleXor(value, distance)
#else
#define THREAD gl_LocalInvocationID.x
#define swap(value, distance) (value)
#endif

// A long dispatch is folded into three axes, which may leave workgroups past the last.
#define GROUP (gl_WorkGroupID.x + GROUPS_X * (gl_WorkGroupID.y + GROUPS_Y * gl_WorkGroupID.z))

#include "chain.glsl"

// The part that has a workgroup, of those across a kernel.
#define owns(part, group) (part < PARTS && group >= FIRST_GROUP(part))
#define part_of(group) (owns(3, group) ? 3 : owns(2, group) ? 2 : owns(1, group) ? 1 : 0)

// Calls `f` with the last number below `count` for which `chosen` holds, or with 0. It must be a
// constant there, and drivers do not unroll a loop around so much code. They inline each call before
// they drop any, so none is written that cannot happen.
#define FOR_ONE_OF(count, chosen, f) PASTED(ONE_OF_, count)(chosen, f)
#define PASTED(a, b) a##b
#define ONE_OF_1(chosen, f) f(0)
#define ONE_OF_2(chosen, f) if (chosen(1)) f(1); else ONE_OF_1(chosen, f)
#define ONE_OF_3(chosen, f) if (chosen(2)) f(2); else ONE_OF_2(chosen, f)
#define ONE_OF_4(chosen, f) if (chosen(3)) f(3); else ONE_OF_3(chosen, f)

#define INFINITY uintBitsToFloat(0x7f800000u)
#define largest_of(v) max(max(v.x, v.y), max(v.z, v.w))
#define ceiling(count, unit) (((count) + (unit) - 1) / (unit))

uvec2 advance(uvec2 address, uint bytes) {
    uint carry;
    uint low = uaddCarry(address.x, bytes, carry);
    return uvec2(low, address.y + carry);
}

#ifdef ARRIVED
// Whether this workgroup is the last of `count` to get here with this counter. If so, it sees what
// they all wrote through `Exchange`. All threads must call it.
bool arrives_last(uint counter, uint count) {
    memoryBarrierBuffer();
    barrier();
    if (THREAD == 0) arrived[0] = atomicAdd(Counters(counters).at[counter], 1);
    barrier();
    if (arrived[0] + 1 < count) return false;
    memoryBarrierBuffer();
    if (THREAD == 0) Counters(counters).at[counter] = 0;
    return true;
}
#endif

float combine(const bool largest, float a, float b) {
    return largest ? max(a, b) : a + b;
}

// The sum or the largest over each run of `span` threads of a subgroup.
float within(const uint span, const bool largest, float value) {
    [[unroll]] for (uint bit = 0; bit < 7; bit++) {
        if (1u << bit < min(span, SUBGROUP)) value = combine(largest, value, swap(value, 1u << bit));
    }
    return value;
}

#ifdef EXCHANGED
// The same over runs of any power of two, or over the workgroup. All threads must call it.
float across(const uint span, const bool largest, float value) {
    value = within(span, largest, value);
    if (span <= SUBGROUP) return value;
    barrier();
    if (THREAD % SUBGROUP == 0) exchanged[THREAD / SUBGROUP] = value;
    barrier();
    const uint count = span / SUBGROUP, width = min(2u << findMSB(count - 1), SUBGROUP);
    value = largest ? -INFINITY : 0.0;
    [[unroll]] for (uint next = 0; next < count; next += width) {
        uint other = next + THREAD % width;
        if (other < count) value = combine(largest, value, exchanged[THREAD / span * count + other]);
    }
    return within(width, largest, value);
}
#else
#define across within
#endif
