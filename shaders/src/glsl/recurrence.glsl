// Linear recurrences. SPLIT threads keep a column of a head's state in their registers while they
// go through the tokens of its slot, which the workgroup fetches CHUNK at a time. In memory, a
// state lies column by column.

#include "common.glsl"

#if CHAINED
#define BOTH_WAYS restrict coherent
#else
#define BOTH_WAYS restrict
#endif
VIEW(State, float, 4, BOTH_WAYS);
VIEW(State4, vec4, 16, BOTH_WAYS);

// The arguments. Those after the values depend on the rule.
#define STATE arguments[0]
#define SLOTS_OF arguments[1]
#define POSITIONS arguments[2]
#define VALUES_OF arguments[3]
#define QUERIES_OF arguments[4]
#define KEYS_OF arguments[5]
#define DECAYS_OF arguments[6]
#define STEPS_OF arguments[6]
#define STRENGTHS_OF arguments[7]
#define READERS_OF arguments[7]
#define WRITERS_OF arguments[8]
#define RESULT arguments[OPERANDS]
// The rates or the filters.
#define TABLE arguments[OPERANDS - 1]

#define COLUMNS (THREADS / SPLIT)
#define ACROSS ceiling(VALUE_SIZE, COLUMNS)
#define HEAD (GROUP / ACROSS % HEADS)
#define OWNER (GROUP / (ACROSS * HEADS))
#define COLUMN (GROUP % ACROSS * COLUMNS + THREAD / SPLIT)
// A thread holds QUADS of a column's groups of four rows.
#define quad_of(index) ((index) * SPLIT + THREAD % SPLIT)
#define own(staged) staged[next * QUADS * SPLIT + quad_of(i)]

vec4 state[QUADS], table[QUADS];

uint slot_of(uint token) {
    return uint(clamp(Ints(SLOTS_OF).at[token], 0, int(SLOTS) - 1));
}

// Four elements of one of the vectors of KEY_SIZE in a buffer, with zeros past its end.
vec4 fetch(uvec2 address, uint vector, uint quad) {
    if (KEY_SIZE % 4 == 0) return 4 * quad < KEY_SIZE ? State4(address).at[vector * (KEY_SIZE / 4) + quad] : vec4(0);
    vec4 found = vec4(0);
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        if (4 * quad + lane < KEY_SIZE) found[lane] = State(address).at[vector * KEY_SIZE + 4 * quad + lane];
    }
    return found;
}

void keep(uint vector, uint quad, vec4 rows) {
    if (KEY_SIZE % 4 == 0) {
        if (4 * quad < KEY_SIZE) State4(STATE).at[vector * (KEY_SIZE / 4) + quad] = rows;
        return;
    }
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        if (4 * quad + lane < KEY_SIZE) State(STATE).at[vector * KEY_SIZE + 4 * quad + lane] = rows[lane];
    }
}

// Puts all that `count` tokens need into shared memory.
void stage(uint first, uint count) {
#ifdef KEYS
    for (uint at = THREAD; at < count * QUADS * SPLIT; at += THREADS) {
        uint head = (first + at / (QUADS * SPLIT)) * HEADS + HEAD, quad = at % (QUADS * SPLIT);
        queries[at] = fetch(QUERIES_OF, head / GROUP_HEADS, quad);
        keys[at] = fetch(KEYS_OF, head / GROUP_HEADS, quad);
#ifdef DECAYS
        decays[at] = fetch(DECAYS_OF, head, quad);
#endif
#ifdef READERS
        readers[at] = fetch(READERS_OF, head, quad);
        writers[at] = fetch(WRITERS_OF, head, quad);
#endif
    }
#endif
    for (uint at = THREAD; at < count * COLUMNS; at += THREADS) {
        uint column = min(GROUP % ACROSS * COLUMNS + at % COLUMNS, VALUE_SIZE - 1);
        uint element = ((first + at / COLUMNS) * HEADS + HEAD) * VALUE_SIZE + column;
        values[at] = Floats(VALUES_OF).at[element];
#ifdef STEPS
        steps[at] = Floats(STEPS_OF).at[element];
#endif
    }
    for (uint at = THREAD; at < count; at += THREADS) {
        uint head = (first + at) * HEADS + HEAD;
        vec4 fact = vec4(slot_of(first + at), Ints(POSITIONS).at[first + at], 1, 1);
        if (DECAY_BY_HEAD == 1) fact.z = Floats(DECAYS_OF).at[head];
        if (LINEAR + DELTA == 1) fact.w = Floats(STRENGTHS_OF).at[head];
        facts[at] = fact;
    }
}

// The sum over a column of what each of its threads has.
float total(vec4 parts) {
    return within(SPLIT, false, (parts.x + parts.y) + (parts.z + parts.w));
}

// Runs one of the staged tokens, and gives its result.
float advance_by(uint next, float decay, float strength) {
    float value = values[next * COLUMNS + THREAD / SPLIT];
    vec4 recalled = vec4(0), result = vec4(0);
#if CONVOLUTION
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = vec4(state[i].yzw, i + 1 < QUADS ? state[min(i + 1, QUADS - 1)].x : 0.0);
    state[(KEY_SIZE - 1) / 4][(KEY_SIZE - 1) % 4] = value;
    [[unroll]] for (uint i = 0; i < QUADS; i++) result += table[i] * state[i];
#else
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
#endif
    return total(result);
}

void main() {
    // With fewer tokens than slots, a slot goes to the workgroups of its first token.
    uint tokens = TOKENS;
    if (OWNER >= (BY_TOKEN == 1 ? tokens : SLOTS)) return;
    uint slot = BY_TOKEN == 1 ? slot_of(OWNER) : OWNER, first = tokens, end = 0;
    for (uint token = 0; token < tokens; token++) {
        bool same = slot_of(token) == slot;
        first = same ? min(first, token) : first;
        end = same ? token + 1 : end;
    }
    if (end == 0 || (BY_TOKEN == 1 && first != OWNER)) return;

    uint column = HEAD * VALUE_SIZE + min(COLUMN, VALUE_SIZE - 1);
    uint kept = slot * HEADS * VALUE_SIZE + column;
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        state[i] = COLUMN < VALUE_SIZE ? fetch(STATE, kept, quad_of(i)) : vec4(0);
        if (SELECTIVE + CONVOLUTION == 1) table[i] = fetch(TABLE, column, quad_of(i));
    }
    [[dont_unroll]] for (; first < end; first += CHUNK) {
        uint count = min(end - first, CHUNK);
        stage(first, count);
        barrier();
        [[dont_unroll]] for (uint next = 0; next < count; next++) {
            vec4 fact = facts[next];
            if (fact.x != float(slot)) continue;
            if (fact.y == 0.0) {
                [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = vec4(0);
            }
            float result = advance_by(next, fact.z, fact.w);
            if (THREAD % SPLIT == 0 && COLUMN < VALUE_SIZE) {
                OutFloats(RESULT).at[(first + next) * HEADS * VALUE_SIZE + column] = result;
            }
        }
        barrier();
    }
    if (COLUMN < VALUE_SIZE) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) keep(kept, quad_of(i), state[i]);
    }
}
