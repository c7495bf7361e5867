// What the CPU's and the GPUs' kernels for attention in prefill agree on.
//
// A tile is up to TOKENS queries of one head and one sequence, which begin at a multiple of TOKENS positions unless
// the batch brings only later ones. It goes through the pages that it sees, with an online softmax in base 2. Vectors
// run along the queries, so keys and values are scalars to them and no sum crosses a vector: a query's result does
// not depend on those beside it.
//
// With INT8, most pages are first packed as int8, and their products are integer dot products. Keys and queries are
// rotated by a Walsh-Hadamard matrix of SPREAD rows, which evens out their channels, and have a scale each. Values
// have a scale for each channel, and softmax weights one for each query and page. Floats remain for
//   - a query's own page, which may not be full yet, and the edges of its window;
//   - the first page of causal attention, whose attention sink would leave the other weights no bits;
//   - any query and page whose scores would be off by more than SCORE_ERROR.

#define SPARE_TILES (ENCODER ? 1 : 2)  // a sequence may leave its last tile ragged, and a decoder's its first too
#define first_tile(sequence) (sequence_start(sequence) / TOKENS + SPARE_TILES * (sequence))

// The index that a sequence's position 0 would have in the batch.
INLINE int origin_of(global const int *step, int sequence) {
    int start = sequence_start(sequence);
    return ENCODER ? start : start - token_entry(start, TOKEN_POSITION);
}

// The last position that a query sees. A decoder's look ahead only within a picture.
INLINE int last_seen(global const int *step, int origin, int position, int length, int ahead) {
    return MIN(position + (ENCODER ? ahead : MIN(ahead, token_entry(origin + position, TOKEN_AHEAD))), length - 1);
}

// Whether the queries of page `own` read page `index` as int8. Each of them then sees all of it.
INLINE int is_packed(int index, int own, int length, int behind, int ahead) {
    int seen_whole = (own - index + 1) * PAGE - 1 <= behind && (index - own + 1) * PAGE - 1 <= ahead;
    return INT8 && seen_whole && (index + 1) * PAGE <= length && (index > 0 || ahead > 0);
}

// A packed page of one KV head, in words. A word of keys has 4 values of one key, and a word of values one value of
// 4 positions. A dot product takes its other operand, queries or weights, either signed or unsigned; the one that
// does not suit it is offset by 128, and the biases take that back.
#define PACKED_KEYS 0                                             // [DIMS / 4][PAGE]
#define PACKED_VALUES (PACKED_KEYS + PADDED * PAGE / 4)           // [PAGE / 4][PADDED]
#define PACKED_KEY_SCALES (PACKED_VALUES + PADDED * PAGE / 4)     // float [PAGE]
#define PACKED_KEY_BIASES (PACKED_KEY_SCALES + PAGE)              // int [PAGE]
#define PACKED_VALUE_SCALES (PACKED_KEY_BIASES + PAGE)            // float [PADDED]
#define PACKED_VALUE_BIASES (PACKED_VALUE_SCALES + PADDED)        // int [PADDED]
#define PACKED_LARGEST_SCALE (PACKED_VALUE_BIASES + PADDED)       // float: of the keys, or NaN

INLINE uint packed_offset(global const int *step, int table, int index, int kv_heads, int head) {
    return (page_start(step, table, index) / PAGE * kv_heads + head) * PACKED_WORDS;
}

// The page that group `x` packs for a sequence, or -1: the x-th of those that its new queries may read as int8.
INLINE int page_to_pack(global const int *step, int sequence, int x, int behind) {
    int origin = origin_of(step, sequence), length = sequence_end(sequence) - origin;
    int index = ENCODER ? x : MAX(1, (sequence_start(sequence) - origin - behind) / PAGE) + x;
    return index < (ENCODER ? length : length - 1) / PAGE ? index : -1;
}

// Rounding moves a code by 0.29 (rms), and rotated codes are about 50 in size, so a score's error is about
// 0.29 * 50 * sqrt(2 * DIMS) times the two scales. SCORE_ERROR is in the softmax's units, powers of 2.
#define SCORE_ERROR 0.3f
#define LARGEST_SCALES (SCORE_ERROR / (20.5f * ROOT_OF_DIMS))
#define TOP_WEIGHT 7.98f  // a page's highest weight becomes 2^TOP_WEIGHT, which a byte just holds
#define NO_SCORE -1e30f   // the maximum before any key; above LOWEST, so that a masked key weighs nothing even then

// 2^x for x <= 0, within 3e-7. It is exactly 1 at 0, and 0 below -80, which keeps subnormals away. A NaN is kept.
INLINE floats power_of_two(floats x) {
    x = x < -80.0f ? (floats)-127.0f : x;
    floats biased = x + 12583039.0f;  // 1.5 * 2^23 + 127: its low bits are the exponent of 2^round(x)
    floats f = x - (biased - 12583039.0f);
    floats p = MAD(MAD(f, (floats)1.32647e-3f, (floats)9.67151e-3f), f, (floats)5.550734e-2f);
    p = MAD(MAD(MAD(p, f, (floats)0.24022242f), f, (floats)0.693147f), f, (floats)1.0f);
    return p * as_floats(as_words(biased) << 23);
}

// From the bits of x + ROUNDER for four x, a word of the bytes x + offset; or, if `is_signed`, of x + offset - 128.
#define ROUNDER 12582912.0f  // 1.5 * 2^23
#define join_bytes(a, b, c, d, offset, is_signed) \
    (((a) + ((b) << 8) + ((c) << 16) + ((d) << 24) + ((offset) * 0x01010101u - 0x8B400000u)) ^ ((is_signed) ? 0x80808080u : 0u))
