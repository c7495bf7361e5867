// What the GPUs' tiles are made of. They work on the halves of a block: 4 words of quants against one vector of inputs.

// The table gives two words of quants with their middle quarters swapped. For one token it is cheaper to swap the
// inputs, which all the rows share.
#define BY_PAIRS (LOOKUP && PAIR_TABLE)
#define lower_halves(a, b) (((a) & 0xFFFFu) | (b) << 16)
#define upper_halves(a, b) ((a) >> 16 | ((b) & 0xFFFF0000u))

// Fills q from `first` on.
INLINE void unpack_half(words *q, int first, WEIGHTS weights, CURSOR at, int block, int upper, local const uint4 *on_chip) {
#if BY_PAIRS
    EACH(j, 2) {
        words nibbles = word(HEADER + 4 * block + 2 * upper + j);
        words a = pairs_at(nibbles, 0, on_chip) | pairs_at(nibbles, 1, on_chip) << 8;
        words b = pairs_at(nibbles, 2, on_chip) | pairs_at(nibbles, 3, on_chip) << 8;
        q[first + 2 * j] = TOKENS == 1 ? a : lower_halves(a, b);
        q[first + 2 * j + 1] = TOKENS == 1 ? b : upper_halves(a, b);
    }
#else
    EACH(j, 4) q[first + j] = quants(weights, at, block, 4 * upper + j);
#endif
}

INLINE dots dot_half(const words *q, int first, uint4 x, dots sums) {
    if (BY_PAIRS && TOKENS == 1) x = (uint4)(lower_halves(x.x, x.y), upper_halves(x.x, x.y), lower_halves(x.z, x.w), upper_halves(x.z, x.w));
    return dot_rows(q[first + 3], x.w, dot_rows(q[first + 2], x.z, dot_rows(q[first + 1], x.y, dot_rows(q[first], x.x, sums))));
}

// What a group's products start from.
#define first_product(metadata, group) (-OFFSET * group_sum(metadata, group))

// Adds one group's products, already times its scale. Every tile for 1 to 8 tokens must do the same arithmetic.
INLINE floats add_group(floats sums, floats scaled, floats minimum, uint4 metadata, int group) {
    if (HAS_MINIMUM) scaled = MAD(minimum, (floats)(GROUPS == 1 ? as_float(metadata.w) : (float)group_sum(metadata, group)), scaled);
    return MAD(scaled, (floats)as_float(metadata.x), sums);
}

// Runs of UNROLL blocks are written out: `block` is number i of its run, where the cursors `body` and `*x` stand.
// cols % 32 is 0, but hides the count from compilers that would unroll the rest against the pragma, and spill.
#define EACH_RUN \
    CURSOR body = at; \
    _Pragma("nounroll") for (int run = 0; run < (UNROLL == BLOCKS ? 1 : BLOCKS / UNROLL + (cols & 31)); \
                             run++, body += UNROLL * (LOW_BITS + HIGH_BITS) * NEXT_WORD, *x += UNROLL * Q8_TOKENS * 3)
#define EACH_BLOCK EACH_RUN _Pragma("unroll") for (int i = 0, block = run * UNROLL; i < UNROLL; i++, block++)
#define q8_part(t, part) fetch_q8(x_q8, *x + (i * Q8_TOKENS + (t)) * 3 + (part))
#define STEP_ARGUMENTS floats *sums, WEIGHTS weights, CURSOR at, Q8_BLOCKS x_q8, Q8_CURSOR *x, int cols, int count, local uint4 *on_chip

// A whole unpacked block, in q, scales and minima, meets token t's q8 block, each part of which `part` reads when needed.
#define MULTIPLY_Q8(t, part) { \
    uint4 metadata = OFFSET ? part(t, 2) : (uint4)0; \
    dots products = dot_half(q, 0, part(t, 0), (dots)first_product(metadata, 0)); \
    if (GROUPS == 2 && !OFFSET) metadata = part(t, 2); \
    if (GROUPS == 2) { \
        sums[t] = add_group(sums[t], dots_to_floats(products) * scales[0], minima[0], metadata, 0); \
        products = (dots)first_product(metadata, 1); \
    } \
    products = dot_half(q, 4, part(t, 1), products); \
    if (GROUPS == 1 && !OFFSET) metadata = part(t, 2); \
    sums[t] = add_group(sums[t], dots_to_floats(products) * scales[GROUPS - 1], minima[GROUPS - 1], metadata, GROUPS - 1); \
}
