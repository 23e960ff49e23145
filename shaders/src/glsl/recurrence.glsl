// Linear recurrences. SPLIT threads keep a column of a head's state in their registers while they
// go through the tokens of its slot. The workgroup has CHUNK tokens in shared memory, and the next
// on their way into registers.

#include "states.glsl"

// The arguments that depend on the rule.
#define QUERIES_OF arguments[4]
#define KEYS_OF arguments[5]
#define DECAYS_OF arguments[6]
#define STEPS_OF arguments[6]
#define STRENGTHS_OF arguments[7]
#define READERS_OF arguments[7]
#define WRITERS_OF arguments[8]

#define COLUMN (FIRST_COLUMN + THREAD / SPLIT)
// A thread holds QUADS of a column's groups of four rows.
#define quad_of(index) ((index) * SPLIT + THREAD % SPLIT)
#define own(staged) staged[next * QUADS * SPLIT + quad_of(i)]

vec4 state[QUADS], table[QUADS];

// This thread's share of the next chunk.
struct ByKey {
    vec4 query, key, decay, reader, writer;
} by_key[KEY_LOADS];
vec2 by_value[VALUE_LOADS];
// A token's slot, 0 if it starts a sequence, its decay and its strength.
vec4 by_token;

// Asks for the chunk at `start`. Tokens past the end repeat the last.
void request(uint start) {
#define head_of(offset) (min(start + (offset), end - 1) * HEADS + HEAD)
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        uint at = load * THREADS + THREAD, head = head_of(at / (QUADS * SPLIT)), quad = at % (QUADS * SPLIT);
        by_key[load].query = fetch(QUERIES_OF, head / GROUP_HEADS, quad);
        by_key[load].key = fetch(KEYS_OF, head / GROUP_HEADS, quad);
        if (DECAY_BY_HEAD + SELECTIVE == 0) by_key[load].decay = fetch(DECAYS_OF, head, quad);
        if (LOW_RANK == 1) by_key[load].reader = fetch(READERS_OF, head, quad);
        if (LOW_RANK == 1) by_key[load].writer = fetch(WRITERS_OF, head, quad);
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        uint at = load * THREADS + THREAD;
        uint element = head_of(at / COLUMNS) * VALUE_SIZE + min(FIRST_COLUMN + at % COLUMNS, VALUE_SIZE - 1);
        by_value[load].x = State(VALUES_OF).at[element];
        if (SELECTIVE == 1) by_value[load].y = State(STEPS_OF).at[element];
    }
    uint head = head_of(THREAD % CHUNK);
    by_token = vec4(0, 1, 1, 1);
    if (!plain) by_token.xy = vec2(slot_of(head / HEADS), !restarts(head / HEADS));
    if (DECAY_BY_HEAD == 1) by_token.z = State(DECAYS_OF).at[head];
    if (LINEAR + DELTA == 1) by_token.w = State(STRENGTHS_OF).at[head];
}

// Puts what was asked for into shared memory.
void share() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        uint at = load * THREADS + THREAD;
        if (at < KEYS) {
            queries[at] = by_key[load].query;
            keys[at] = by_key[load].key;
#ifdef DECAYS
            decays[at] = by_key[load].decay;
#endif
#ifdef READERS
            readers[at] = by_key[load].reader;
            writers[at] = by_key[load].writer;
#endif
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        uint at = load * THREADS + THREAD;
        if (at < VALUES) values[at] = by_value[load].x;
#ifdef STEPS
        if (at < STEPS) steps[at] = by_value[load].y;
#endif
    }
    if (THREAD < CHUNK) facts[THREAD] = by_token;
}

// The sum over a column of what each of its threads has.
float total(vec4 parts) {
    return within(SPLIT, false, (parts.x + parts.y) + (parts.z + parts.w));
}

// Runs one of the staged tokens, and gives its result.
float advance_by(uint next) {
    float value = values[next * COLUMNS + THREAD / SPLIT], decay = facts[next].z, strength = facts[next].w;
    vec4 recalled = vec4(0), result = vec4(0);
#if LAGGED
    [[unroll]] for (uint i = 0; i < QUADS; i++) result += own(queries) * state[i];
#elif LOW_RANK
    [[unroll]] for (uint i = 0; i < QUADS; i++) recalled += own(readers) * state[i];
#endif

#if SELECTIVE
    strength = steps[next * COLUMNS + THREAD / SPLIT];
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] *= exp(strength * table[i]);
#elif DECAY_BY_HEAD
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] *= decay;
#else
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] *= own(decays);
#endif

#if DELTA
    [[unroll]] for (uint i = 0; i < QUADS; i++) recalled += own(keys) * state[i];
    value -= total(recalled);
#elif LOW_RANK
    float written = total(recalled);
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] += own(writers) * written;
#endif
    value *= strength;
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] += own(keys) * value;
    if (LAGGED == 0) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) result += own(queries) * state[i];
    }
    return total(result);
}

void main() {
    if (!find_tokens()) return;
    request(first);
    uint column = HEAD * VALUE_SIZE + min(COLUMN, VALUE_SIZE - 1);
    uint kept = slot * HEADS * VALUE_SIZE + column;
    bool fresh = restarts(first), writes = THREAD % SPLIT == 0 && COLUMN < VALUE_SIZE;
#define give(token, result) if (writes) OutFloats(RESULT).at[(token) * HEADS * VALUE_SIZE + column] = result
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        state[i] = COLUMN < VALUE_SIZE && !fresh ? fetch(STATE, kept, quad_of(i)) : vec4(0);
        if (SELECTIVE == 1) table[i] = fetch(TABLE, column, quad_of(i));
    }
    [[dont_unroll]] for (uint start = first; start < end; start += CHUNK) {
        uint count = min(end - start, CHUNK), next = 0;
        share();
        barrier();
        if (start + CHUNK < end) request(start + CHUNK);
        // With no branch between them, the loads and the sums of neighbouring tokens overlap.
        [[dont_unroll]] for (; RUN > 1 && plain && next + RUN <= count; next += RUN) {
            float results[RUN];
            [[unroll]] for (uint step = 0; step < RUN; step++) results[step] = advance_by(next + step);
            [[unroll]] for (uint step = 0; step < RUN; step++) give(start + next + step, results[step]);
        }
        [[dont_unroll]] for (; next < count; next++) {
            if (!plain && facts[next].x != float(slot)) continue;
            if (facts[next].y == 0.0) {
                [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = vec4(0);
            }
            float result = advance_by(next);
            give(start + next, result);
        }
        barrier();
    }
    if (COLUMN < VALUE_SIZE) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) keep(kept, quad_of(i), state[i]);
    }
}
