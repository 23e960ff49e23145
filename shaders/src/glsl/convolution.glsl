// The recurrence that is a causal convolution. Its state is only the latest values, so SPLIT threads
// share a column's tokens: each starts KEY_SIZE tokens before its own, which fills its window.

#include "states.glsl"

vec4 window[QUADS], filters[QUADS];

float advance_by(float value) {
    vec4 result = vec4(0);
    [[unroll]] for (uint i = 0; i < QUADS; i++) window[i] = vec4(window[i].yzw, i + 1 < QUADS ? window[min(i + 1, QUADS - 1)].x : 0.0);
    window[(KEY_SIZE - 1) / 4][(KEY_SIZE - 1) % 4] = value;
    [[unroll]] for (uint i = 0; i < QUADS; i++) result += filters[i] * window[i];
    return (result.x + result.y) + (result.z + result.w);
}

void main() {
    if (!find_tokens()) return;
    bool inside = FIRST_COLUMN + THREAD % COLUMNS < VALUE_SIZE;
    uint column = HEAD * VALUE_SIZE + min(FIRST_COLUMN + THREAD % COLUMNS, VALUE_SIZE - 1);
    uint kept = slot * HEADS * VALUE_SIZE + column;
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        window[i] = fetch(STATE, kept, i);
        filters[i] = fetch(TABLE, column, i);
    }
    // The thread with the last token writes the state, once the others have read it.
    if (SPLIT > 1) {
        memoryBarrierBuffer();
        barrier();
    }
    uint share = ceiling(end - first, SPLIT), own = first + THREAD / COLUMNS * share, stop = min(own + share, end);
    if (own >= end || !inside) return;
    uint start = plain ? own - min(own - first, KEY_SIZE) : own;
    for (uint seen = 0; !plain && start > first && seen < KEY_SIZE; start--) seen += uint(slot_of(start - 1) == slot);

    [[dont_unroll]] for (; start < stop; start += CHUNK) {
        float values[CHUNK];
        bool ours[CHUNK], fresh[CHUNK];
        [[unroll]] for (uint next = 0; next < CHUNK; next++) {
            uint token = min(start + next, stop - 1);
            values[next] = State(VALUES_OF).at[token * HEADS * VALUE_SIZE + column];
            ours[next] = slot_of(token) == slot;
            fresh[next] = restarts(token);
        }
        [[unroll]] for (uint next = 0; next < CHUNK; next++) {
            if (start + next < stop && ours[next]) {
                [[unroll]] for (uint i = 0; i < QUADS; i++) window[i] = fresh[next] ? vec4(0) : window[i];
                float result = advance_by(values[next]);
                if (start + next >= own) OutFloats(RESULT).at[(start + next) * HEADS * VALUE_SIZE + column] = result;
            }
        }
    }
    if (stop == end) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) keep(kept, i, window[i]);
    }
}
