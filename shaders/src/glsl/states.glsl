// What the kernels of recurrences share: their arguments, and the tokens of a workgroup's slot. In
// memory, a state lies column by column.

#include "common.glsl"

#if CHAINED
#define BOTH_WAYS restrict coherent
#else
#define BOTH_WAYS restrict
#endif
VIEW(State, float, 4, BOTH_WAYS);
VIEW(State4, vec4, 16, BOTH_WAYS);

#define STATE arguments[0]
#define SLOTS_OF arguments[1]
#define POSITIONS arguments[2]
#define VALUES_OF arguments[3]
#define RESULT arguments[OPERANDS]
// The rates or the filters.
#define TABLE arguments[OPERANDS - 1]

#define COLUMNS (THREADS / SPLIT)
#define ACROSS ceiling(VALUE_SIZE, COLUMNS)
#define HEAD (GROUP / ACROSS % HEADS)
#define OWNER (GROUP / (ACROSS * HEADS))
#define FIRST_COLUMN (GROUP % ACROSS * COLUMNS)

uint slot_of(uint token) {
    return uint(clamp(Ints(SLOTS_OF).at[token], 0, int(SLOTS) - 1));
}

bool restarts(uint token) {
    return Ints(POSITIONS).at[token] == 0;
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

// The workgroup's slot has tokens from `first` to before `end`. They are `plain` if no other slot
// has one among them, and none but the first is at position 0.
uint slot, first, end;
bool plain;

// Finds them, and says whether there is work. With fewer tokens than slots, a slot goes to the
// workgroups of its first token. All threads must call it, and TEAM of them share the search.
bool find_tokens() {
    uint tokens = TOKENS;
    if (OWNER >= (BY_TOKEN == 1 ? tokens : SLOTS)) return false;
    slot = BY_TOKEN == 1 ? slot_of(OWNER) : OWNER;
    float earliest = float(tokens), ending = 0.0, count = 0.0, restart = 0.0;
    for (uint token = THREAD % TEAM; token < tokens; token += TEAM) {
        bool again = restarts(token);
        if (slot_of(token) != slot) continue;
        earliest = min(earliest, float(token));
        ending = float(token + 1);
        count += 1.0;
        restart = again ? float(token) : restart;
    }
    first = uint(-across(TEAM, true, -earliest));
    end = uint(across(TEAM, true, ending));
    count = across(TEAM, false, count);
    plain = across(TEAM, true, restart) <= float(first) && count == float(end - first);
    return end > 0 && (BY_TOKEN == 0 || first == OWNER);
}
