// What both attention shaders share. The rows of one KV head are its query heads, token after
// token. A workgroup takes GROUP_ROWS of them and one of SPLIT shares of their context, in blocks.
// Scores are in base 2.

VIEW(Exchange, float, 4, coherent);
VIEW(Counters, uint, 4, coherent);

#define KEYS arguments[1]
#define VALUES arguments[2]

#define SHARE (GROUP % SPLIT)
#define KV_HEAD (GROUP / SPLIT % KV_HEADS)
// The last tokens see the most, so they start first.
#define FIRST_ROW ((ROW_GROUPS - 1 - GROUP / (SPLIT * KV_HEADS)) * GROUP_ROWS)
#define ROW_COUNT (TOKENS * QUERY_HEADS)

const bool ONE_TOKEN = QUERY_HEADS % GROUP_ROWS == 0;
const float LOG2_E = 1.442695041, LOWEST = -1e30;

// A row's position among the queries and the results. Rows past the end repeat the last.
uint row_index(uint row) {
    row = min(FIRST_ROW + min(row, GROUP_ROWS - 1), ROW_COUNT - 1);
    return (row / QUERY_HEADS * KV_HEADS + KV_HEAD) * QUERY_HEADS + row % QUERY_HEADS;
}

uint token_of(uint row) {
    return (ONE_TOKEN ? FIRST_ROW : min(FIRST_ROW + min(row, GROUP_ROWS - 1), ROW_COUNT - 1)) / QUERY_HEADS;
}

bool exists(uint row) {
    return row < GROUP_ROWS && FIRST_ROW + row < ROW_COUNT;
}

uint sequence_of(uint token) {
    return ONE_SEQUENCE == 1 ? 0 : uint(max(min(Ints(arguments[4]).at[token], int(SEQUENCES) - 1), 0));
}

// The first and the last position that a token sees.
ivec2 seen_by(uint token) {
    int last = clamp(Ints(arguments[5]).at[token], 0, int(TABLE_WIDTH * PAGE) - 1);
    return ivec2(WINDOW == 0 ? 0 : max(last + 1 - int(WINDOW), 0), last);
}

uint page_of(uint sequence, uint position) {
    uint entry = sequence * TABLE_WIDTH + min(position / PAGE, TABLE_WIDTH - 1);
    return uint(clamp(Ints(arguments[3]).at[entry], 0, int(PAGES) - 1));
}

// Neighbouring tokens of one sequence, with the positions that any and that all of them see.
struct Run {
    uint start, end, sequence;
    ivec2 any, all;
};

Run run_from(uint token) {
    Run run = Run(token, token + 1, sequence_of(token), seen_by(token), seen_by(token));
    [[dont_unroll]] for (; !ONE_TOKEN && run.end <= token_of(GROUP_ROWS) && sequence_of(run.end) == run.sequence; run.end++) {
        ivec2 seen = seen_by(run.end);
        run.any = ivec2(min(run.any.x, seen.x), max(run.any.y, seen.y));
        run.all = ivec2(max(run.all.x, seen.x), min(run.all.y, seen.y));
    }
    if (run.start > token_of(0) || run.end <= token_of(GROUP_ROWS)) run.all = ivec2(1, 0);
    return run;
}

// How many workgroups share the context, if each is worth its while from this many positions on.
uint shares_for(const uint positions) {
    uint longest = 0;
    [[dont_unroll]] for (uint token = token_of(0); SPLIT > 1 && token <= token_of(GROUP_ROWS); token++) {
        longest = max(longest, uint(seen_by(token).y - seen_by(token).x));
        if (ONE_TOKEN) break;
    }
    return min(longest / positions + 1, SPLIT);
}

ivec2 seen_in(Run run, uint row) {
    uint token = token_of(row);
    return token >= run.start && token < run.end ? seen_by(token) : ivec2(1, 0);
}

float capped(float score) {
#ifdef SOFT_CAP
    return (1.0 - 2.0 / (exp2(score * (2.0 / SOFT_CAP)) + 1.0)) * (SOFT_CAP * LOG2_E);
#else
    return score;
#endif
}

// Two f16 values, with 0 for an infinity or a NaN, which a weight of 0 would not cancel.
uint finite(uint pair) {
    return pair & ~((((pair & 0x7c007c00u) + 0x04000400u & 0x80008000u) >> 15) * 0xffff);
}

#ifdef OUTPUTS
// Joins the SLICES entries of `outputs`, which `totals` (largest score, sum of weights) go with,
// and then the `shares` workgroups that had work. Whichever ends last adds those up, in order.
void finish(uint shares) {
    const uint size = GROUP_ROWS * VALUE_SIZE, record = size + 2 * GROUP_ROWS;
    uint tile = GROUP / SPLIT, records = tile * SPLIT * record;
    barrier();
    [[dont_unroll]] for (uint element = THREAD; element < size; element += THREADS) {
        uint row = element / VALUE_SIZE;
        float top = LOWEST, weight = 0.0, value = 0.0;
        [[unroll]] for (uint slice = 0; slice < SLICES; slice++) top = max(top, totals[slice * GROUP_ROWS + row].x);
        [[unroll]] for (uint slice = 0; slice < SLICES; slice++) {
            vec2 total = totals[slice * GROUP_ROWS + row];
            weight += exp2(total.x - top) * total.y;
            value += exp2(total.x - top) * outputs[slice * size + element];
        }
        if (SPLIT == 1 || shares == 1) {
            if (exists(row)) OutFloats(arguments[6]).at[row_index(row) * VALUE_SIZE + element % VALUE_SIZE] = value / weight;
            continue;
        }
        uint own = records + SHARE * record;
        Exchange(workspace).at[own + element] = value;
        if (element % VALUE_SIZE != 0) continue;
        Exchange(workspace).at[own + size + 2 * row] = top;
        Exchange(workspace).at[own + size + 2 * row + 1] = weight;
    }
#if SPLIT > 1
    if (shares == 1) return;
    memoryBarrierBuffer();
    barrier();
    if (THREAD == 0) arrived[0] = atomicAdd(Counters(counters).at[tile], 1);
    barrier();
    if (arrived[0] + 1 < shares) return;
    memoryBarrierBuffer();
    if (THREAD == 0) Counters(counters).at[tile] = 0;
    [[dont_unroll]] for (uint element = THREAD; element < size; element += THREADS) {
        uint row = element / VALUE_SIZE;
        float top = LOWEST, weight = 0.0, value = 0.0;
        vec3 parts[SPLIT];
        Exchange values = Exchange(advance(workspace, 4 * (records + element)));
        Exchange scores = Exchange(advance(workspace, 4 * (records + size + 2 * row)));
        [[unroll]] for (uint share = 0; share < SPLIT; share++) {
            vec3 part = vec3(scores.at[share * record], scores.at[share * record + 1], values.at[share * record]);
            parts[share] = share < shares ? part : vec3(LOWEST, 0, 0);
        }
        [[unroll]] for (uint share = 0; share < SPLIT; share++) top = max(top, parts[share].x);
        [[unroll]] for (uint share = 0; share < SPLIT; share++) {
            float factor = exp2(parts[share].x - top);
            weight += factor * parts[share].y;
            value += factor * parts[share].z;
        }
        if (exists(row)) OutFloats(arguments[6]).at[row_index(row) * VALUE_SIZE + element % VALUE_SIZE] = value / weight;
    }
#endif
}
#endif
