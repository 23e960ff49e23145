// Reads the caches for attention on cooperative matrices, in blocks of 32 positions. In a piece, each
// thread of a crew of 32 has 8 elements of a key, or 8 positions of an element of the values.

#if KEY_BRAIN
#define BRAIN_MATRICES
#endif
#include "matrices.glsl"
#include "attention_common.glsl"

#if CHAINED
#define Cached Words4
#define Cached2 Words2
#define Cached1 Words
#else
#define Cached Early4
#define Cached2 Early2
#define Cached1 Early
#endif

// A block has KEY_SIZE / 8 pieces of keys, and then those of the values.
const uint KEY_PIECES = KEY_SIZE / 8, PIECES = KEY_PIECES + OWN_VALUES / 8;

#define CREW_LANE (THREAD % 32)
#define key_position(piece) (CREW_LANE / 8 * 8 + (piece) % 4 * 2 + CREW_LANE / 4 % 2)
#define is_plain(run, block) (32 * (block) >= run.all.x && 32 * (block) + 31 <= run.all.y)

// Two steps of `query_quad` go with the keys of a piece, in the thread that has this quarter of them.
#ifdef KEY_SCALES
// A thread's piece of a quantized key is whole words, whose halves give each pair its two elements.
#define key_word(pair) ((pair) * KEY_BITS / 16)
#define key_bit(pair) ((pair) * KEY_BITS % 16)

vec4 query_quad(uint row, const uint step, uint quarter) {
    Floats own = Floats(advance(arguments[0], 4 * (row_index(row) * KEY_SIZE + quarter * KEY_BITS / 4)));
    const uvec2 pairs = step % 2 * 2 + uvec2(0, 1), at = step / 2 * 32 + key_word(pairs) + key_bit(pairs);
    return vec4(own.at[at.x], own.at[at.x + 16], own.at[at.y], own.at[at.y + 16]);
}
#else
#define query_quad(row, step, quarter) Floats4(arguments[0]).at[row_index(row) * KEY_SIZE / 4 + (step) / 2 * 8 + (quarter) * 2 + (step) % 2]
#endif

#define head_in(page) ((page) * KV_HEADS + KV_HEAD)

// A piece as it is loaded. Codes are decoded only where they are used, so that nothing waits for them.
struct Piece {
    uvec4 words, more, scales;
};

// Two codes, at the bottom of the halves of a word, times their scales. A code in the low bits of
// 1024 is an f16, with no conversion.
uint scaled(uint codes, uint scales, const uint bits) {
    precise f16vec2 levels = unpackFloat2x16(codes & 0x10001u * ((1u << bits) - 1) | 0x64006400u) - float16_t(1024.0 + (1 << bits - 1));
    return packFloat2x16(levels * unpackFloat2x16(scales));
}

Piece key_piece(uint page, uint block, uint piece) {
    Piece loaded;
    uint place = head_in(page) * PAGE + 32 * block % PAGE + key_position(0);
#ifdef KEY_SCALES
    const uint words = KEY_SIZE / 32 * KEY_BITS;
    uvec2 own = advance(KEYS, 4 * (place * words + CREW_LANE % 4 * KEY_BITS / 4));
    uint at = piece % 4 * 2 * words + piece / 4 * KEY_BITS;
    loaded.words.xy = KEY_BITS == 8 ? Cached2(own).at[at / 2] : uvec2(Cached1(own).at[at]);
    uvec2 scales = advance(KEY_SCALES, scale_for(head_in(page), KEY_SIZE, 0, place) / 2 * 4);
    loaded.scales.x = Cached1(scales).at[piece / 4 * PAGE / 2 + piece % 4];
#else
    loaded.words = Cached(advance(KEYS, 2 * (place * KEY_SIZE + CREW_LANE % 4 * 8))).at[piece % 4 * KEY_SIZE / 4 + piece / 4 * 4];
#endif
    return loaded;
}

uvec4 keys_in(Piece loaded) {
#ifdef KEY_SCALES
    uint scales = (loaded.scales.x >> CREW_LANE / 4 % 2 * 16 & 0xffff) * 0x10001u;
    uvec4 pairs;
    [[unroll]] for (uint pair = 0; pair < 4; pair++) pairs[pair] = scaled(loaded.words[key_word(pair)] >> key_bit(pair), scales, KEY_BITS);
    return pairs;
#else
    return loaded.words;
#endif
}

// The four pieces of a quantized block are in the same words.
Piece value_piece(uint page, uint block, uint piece) {
    Piece loaded;
    uint position = 32 * block % PAGE + CREW_LANE % 4 * 8;
#ifdef VALUE_SCALES
    uvec2 own = advance(VALUES, 4 * ((head_in(page) * (VALUE_SIZE / 32 * VALUE_BITS) + word_for(CREW_LANE / 4, VALUE_BITS)) * PAGE + position));
    loaded.words = Cached(own).at[piece / 4 * VALUE_BITS * PAGE / 4];
    loaded.more = Cached(own).at[piece / 4 * VALUE_BITS * PAGE / 4 + 1];
    loaded.scales = Cached(advance(VALUE_SCALES, 2 * scale_for(head_in(page), VALUE_SIZE, 0, position))).at[piece / 4 * PAGE / 8];
#else
    loaded.words = Cached(advance(VALUES, 2 * ((head_in(page) * VALUE_SIZE + CREW_LANE / 4) * PAGE + position))).at[piece * PAGE];
#endif
    return loaded;
}

uvec4 values_in(Piece loaded, uint piece) {
#ifdef VALUE_SCALES
    uvec4 even = uvec4(loaded.words.xz, loaded.more.xz), odd = uvec4(loaded.words.yw, loaded.more.yw);
    uvec4 pairs = piece % 4 < 2 ? even & 0xffffu | odd << 16 : even >> 16 | odd & 0xffff0000u;
    pairs >>= piece % 2 * 8 + bit_for(CREW_LANE / 4, VALUE_BITS);
    [[unroll]] for (uint pair = 0; pair < 4; pair++) pairs[pair] = scaled(pairs[pair], loaded.scales[pair], VALUE_BITS);
    return pairs;
#else
    return loaded.words;
#endif
}

// For a workgroup that loads a block once, its crews take turns at the pieces. Where the turn alone
// tells what kind a piece is, the driver is told so.
#define carried_piece(next) (next * THREADS / 32 + THREAD / 32)
#define is_before(next, piece) (((piece) % (THREADS / 32) == 0 ? next * THREADS / 32 : carried_piece(next)) < (piece))
