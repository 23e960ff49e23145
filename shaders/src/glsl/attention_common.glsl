// What both attention shaders share. The rows of one KV head are its query heads, token after
// token. A workgroup takes GROUP_ROWS of them and one of SPLIT shares of their context, in blocks.
// Scores are in base 2.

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

int position_of(uint token) {
    return clamp(Ints(arguments[5]).at[token], 0, int(TABLE_WIDTH * PAGE) - 1);
}

// The first position that is seen from one.
#define horizon(position) (WINDOW == 0 ? 0 : max((position) + 1 - int(WINDOW), 0))

#define entry_of(sequence, position) ((sequence) * TABLE_WIDTH + min((position) / PAGE, TABLE_WIDTH - 1))
#define valid_page(entry) uint(clamp(int(entry), 0, int(PAGES) - 1))
#define page_of(sequence, position) valid_page(Ints(arguments[3]).at[entry_of(sequence, position)])

// Neighbouring tokens of one sequence, with the positions that any and that all of them see.
struct Run {
    uint start, end, sequence;
    ivec2 any, all;
};

// Every thread goes through all tokens. If they shared that work, the driver would not know that
// they agree on the loop over blocks, and would guard each shuffle in it.
const uint TOKENS_EACH = (GROUP_ROWS + 2 * QUERY_HEADS - 2) / QUERY_HEADS;

Run run_from(uint start) {
    uint sequence = sequence_of(start), last = token_of(GROUP_ROWS), end = start + 1;
    ivec2 range = ivec2(position_of(start));
    [[unroll]] for (uint next = 1; next < TOKENS_EACH && !ONE_TOKEN; next++) {
        uint token = min(start + next, last);
        int position = position_of(token);
        bool same = sequence_of(token) == sequence;
        if (same && token == end) {
            end++;
            range = ivec2(min(range.x, position), max(range.y, position));
        }
    }
    bool whole = start == token_of(0) && end > last;
    return Run(start, end, sequence, ivec2(horizon(range.x), range.y), whole ? ivec2(horizon(range.y), range.x) : ivec2(1, 0));
}

// How many workgroups share the context, if each is worth its while from this many positions on.
uint shares_for(Run first, const uint positions) {
    if (SPLIT == 1) return 1;
    int last = first.any.y;
    if (!ONE_TOKEN && ONE_SEQUENCE == 0) {
        for (uint token = first.end; token <= token_of(GROUP_ROWS); token++) last = max(last, position_of(token));
    }
    return min(uint(last - horizon(last)) / positions + 1, SPLIT);
}

// The first and the last position that a row sees, if it is of this run.
ivec2 seen_in(Run run, uint row) {
    if (ONE_TOKEN) return run.any;
    uint token = token_of(row);
    int last = position_of(token);
    return token >= run.start && token < run.end ? ivec2(horizon(last), last) : ivec2(1, 0);
}

float capped(float score) {
#ifdef SOFT_CAP
    return (1.0 - 2.0 / (exp2(score * (2.0 / SOFT_CAP)) + 1.0)) * (SOFT_CAP * LOG2_E);
#else
    return score;
#endif
}

// What a row's sums are divided by, from its largest score and the sum of its weights.
float divisor(uint row, float top, float weight) {
    if (SINKS == 0) return weight;
    return weight + exp2(Floats(arguments[7]).at[row_index(row) % (KV_HEADS * QUERY_HEADS)] * LOG2_E - top);
}

// Two values or their scales, with 0 for an infinity or a NaN, which a weight of 0 would not cancel.
uint finite(uint pair) {
    const uint least = VALUE_BRAIN == 1 ? 0x00800080u : 0x04000400u;
    return pair & ~((((pair & 0x80008000u - least) + least & 0x80008000u) >> 15) * 0xffff);
}

uvec4 cleaned(uvec4 pairs) {
    return uvec4(finite(pairs.x), finite(pairs.y), finite(pairs.z), finite(pairs.w));
}

// A quantized cache, which `cache.rs` describes: the word and the bit of an element's code, and the
// index of a scale. `head` counts through the pages.
#define word_for(element, bits) ((element) / 32 * (bits) + (element) % (bits))
#define bit_for(element, bits) ((element) % 32 - (element) % (bits))
#define scale_for(head, size, element, position) (((head) * ((size) / 32) + (element) / 32) * PAGE + (position) % PAGE)

#ifdef OUTPUTS
#define output_at(index) outputs[(index) / 4][(index) % 4]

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
            value += exp2(total.x - top) * output_at(slice * size + element);
        }
        if (SPLIT == 1 || shares == 1) {
            if (exists(row)) OutFloats(arguments[6]).at[row_index(row) * VALUE_SIZE + element % VALUE_SIZE] = value / divisor(row, top, weight);
            continue;
        }
        uint own = records + SHARE * record;
        Exchange(workspace).at[own + element] = value;
        if (element % VALUE_SIZE != 0) continue;
        Exchange(workspace).at[own + size + 2 * row] = top;
        Exchange(workspace).at[own + size + 2 * row + 1] = weight;
    }
#if SPLIT > 1
    if (shares == 1 || !arrives_last(tile, shares)) return;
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
        if (exists(row)) OutFloats(arguments[6]).at[row_index(row) * VALUE_SIZE + element % VALUE_SIZE] = value / divisor(row, top, weight);
    }
#endif
}
#endif
