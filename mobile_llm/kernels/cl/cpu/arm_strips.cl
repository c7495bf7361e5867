// The functions of spans.cl for sdot and smmla: 8 rows times 8 tokens, in 16 registers of sums.
// With smmla a register of weights is 2 rows of 8 columns, and one of sums is [2 tokens][2 rows]. With sdot they are
// 4 rows of 4 columns, and 4 rows of a token. Either way sums[4 * a + b] belongs to the pair of tokens a.

typedef VECTOR_OF(float, 4) quad;

INLINE halfwords low_halves_twice(halfwords x) { return __builtin_shufflevector(x, x, 0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14); }

INLINE words high_bytes(halfwords even, halfwords odd) {
    uint4 low, high;
    __asm__("trn2 %0.16b, %1.16b, %2.16b" : "=w"(low) : "w"(even.lo), "w"(odd.lo));
    __asm__("trn2 %0.16b, %1.16b, %2.16b" : "=w"(high) : "w"(even.hi), "w"(odd.hi));
    return (words)(low, high);
}

INLINE void store_run(Strip *strip, int run, words first, words second) {
#ifdef I8MM
    strip->codes[2 * run] = __builtin_shufflevector(first, second, 0, 8, 1, 9, 2, 10, 3, 11);
    strip->codes[2 * run + 1] = __builtin_shufflevector(first, second, 4, 12, 5, 13, 6, 14, 7, 15);
#else
    strip->codes[2 * run] = first, strip->codes[2 * run + 1] = second;
#endif
}

// The scales for each b, then those times -ROUNDER, which is exact once their last two bits are gone.
INLINE void store_scales(Strip *strip, floats scales) {
    scales = as_floats(as_words(scales) & ~3u);
#ifdef I8MM
    strip->scales[0] = scales.s01012323, strip->scales[1] = scales.s45456767;
#else
    strip->scales[0] = strip->scales[1] = scales;
#endif
    strip->scales[2] = strip->scales[0] * -ROUNDER, strip->scales[3] = strip->scales[1] * -ROUNDER;
}

INLINE floats token_sums(const floats *sums, int token) {
#ifdef I8MM
    floats low = sums[token & ~1], high = sums[token | 1];
    return token % 2 ? (floats)(low.s2367, high.s2367) : (floats)(low.s0145, high.s0145);
#else
    return sums[token];
#endif
}

// The product is written out in assembly, so that every version of clang gives the same order: in-order cores need
// each load well before its use. Sums are in v0 to v15. One run's weights and tokens are in v16 to v19 and v20 to
// v23, while the next run's are loaded into v24 to v31, and so on by turns.
#ifdef I8MM
#define PRODUCT(sum, w, x) "smmla v" #sum ".4s, v" #x ".16b, v" #w ".16b\n"
#define PAIR(a, b, c, d, w0, w1, w2, w3, x, load, other) \
    PRODUCT(a, w0, x) PRODUCT(b, w1, x) load PRODUCT(c, w2, x) PRODUCT(d, w3, x) other
#define STRIP_RUN(w0, w1, w2, w3, x0, x1, x2, x3, load_0, load_1, load_2, load_3) \
    PAIR(0, 1, 2, 3, w0, w1, w2, w3, x0, load_0, load_1) PAIR(4, 5, 6, 7, w0, w1, w2, w3, x1, load_2, load_3) \
    PAIR(8, 9, 10, 11, w0, w1, w2, w3, x2, , ) PAIR(12, 13, 14, 15, w0, w1, w2, w3, x3, , )
#else
#define PRODUCT(sum, w, x, word) "sdot v" #sum ".4s, v" #w ".16b, v" #x ".4b[" #word "]\n"
#define PAIR(a, b, c, d, low, high, x, word, next) \
    PRODUCT(a, low, x, word) PRODUCT(b, high, x, word) PRODUCT(c, low, x, next) PRODUCT(d, high, x, next)
#define HALF_RUN(low, high, x0, x1, x2, x3, word, next, load, other) \
    PAIR(0, 1, 2, 3, low, high, x0, word, next) load PAIR(4, 5, 6, 7, low, high, x1, word, next) \
    PAIR(8, 9, 10, 11, low, high, x2, word, next) other PAIR(12, 13, 14, 15, low, high, x3, word, next)
#define STRIP_RUN(w0, w1, w2, w3, x0, x1, x2, x3, load_0, load_1, load_2, load_3) \
    HALF_RUN(w0, w1, x0, x1, x2, x3, 0, 2, load_0, load_1) HALF_RUN(w2, w3, x0, x1, x2, x3, 1, 3, load_2, load_3)
#endif
#define LOAD(a, b, from, at) "ldp q" #a ", q" #b ", [%[" #from "], #" #at "]\n"
#define STORE(a, b, at) "stp q" #a ", q" #b ", [%[sums], #" #at "]\n"
#define TWO_RUNS(at) \
    STRIP_RUN(16, 17, 18, 19, 20, 21, 22, 23, LOAD(24, 25, w, at + 64), LOAD(28, 29, x, at + 64), LOAD(26, 27, w, at + 96), LOAD(30, 31, x, at + 96)) \
    STRIP_RUN(24, 25, 26, 27, 28, 29, 30, 31, LOAD(16, 17, w, at + 128), LOAD(20, 21, x, at + 128), LOAD(18, 19, w, at + 160), LOAD(22, 23, x, at + 160))

// The integer sums start from the bits of ROUNDER, and so are floats as they stand. One fused product takes ROUNDER
// off and applies the rows' scales (v16 to v19); a second applies the tokens' and adds to the float sums.
#define MLA(to, a, b) "fmla v" #to ".4s, v" #a ".4s, v" #b "\n"
#define SCALE_ROWS(a, b, c, d, t0, t1, t2, t3) MLA(t0, a, 16.4s) MLA(t1, b, 17.4s) MLA(t2, c, 18.4s) MLA(t3, d, 19.4s)
#ifdef I8MM
#define SCALE_TOKENS(a, b, c, d, t0, t1, t2, t3, both, first, second) MLA(a, t0, both) MLA(b, t1, both) MLA(c, t2, both) MLA(d, t3, both)
#else
#define SCALE_TOKENS(a, b, c, d, t0, t1, t2, t3, both, first, second) MLA(a, t0, first) MLA(b, t1, first) MLA(c, t2, second) MLA(d, t3, second)
#endif
#define LOAD_FOUR(a, b, c, d, from, at) LOAD(a, b, from, at) LOAD(c, d, from, at + 32)
#define TWO_PAIRS(a, b, c, d, e, f, g, h, at, both, others, t0, t1, t2, t3) \
    LOAD_FOUR(24, 25, 26, 27, scales, 64) LOAD_FOUR(28, 29, 30, 31, scales, 64) \
    SCALE_ROWS(a, b, c, d, 24, 25, 26, 27) LOAD_FOUR(a, b, c, d, sums, at) \
    SCALE_ROWS(e, f, g, h, 28, 29, 30, 31) LOAD_FOUR(e, f, g, h, sums, at + 64) \
    SCALE_TOKENS(a, b, c, d, 24, 25, 26, 27, both, t0, t1) SCALE_TOKENS(e, f, g, h, 28, 29, 30, 31, others, t2, t3) \
    STORE(a, b, at) STORE(c, d, at + 32) STORE(e, f, at + 64) STORE(g, h, at + 96)

// What all the strips of a tile need.
typedef struct { floats rounders; quad scales[4]; } Tokens;

INLINE void prepare_tokens(Tokens *tokens, const char *tile) {
    const quad *scales = (const quad *)tile_scales(tile);
    tokens->rounders = ROUNDER;
#ifdef I8MM
    EACH_OF(i, 2, tokens->scales[2 * i] = scales[i].s0011; tokens->scales[2 * i + 1] = scales[i].s2233)
#else
    EACH_OF(i, 2, tokens->scales[i] = scales[i])
#endif
}

INLINE void multiply_strip(floats *sums, const Strip *strip, const char *tile, const Tokens *tokens, int blocks) {
    const void *w = strip->codes, *x = tile;
    __asm__ volatile(
        LOAD_FOUR(16, 17, 18, 19, w, 0) LOAD_FOUR(20, 21, 22, 23, x, 0)
        LOAD(0, 1, tokens, 0) LOAD(2, 3, tokens, 0) LOAD(4, 5, tokens, 0) LOAD(6, 7, tokens, 0)
        LOAD(8, 9, tokens, 0) LOAD(10, 11, tokens, 0) LOAD(12, 13, tokens, 0) LOAD(14, 15, tokens, 0)
        "1:\n" TWO_RUNS(0) "subs %w[blocks], %w[blocks], #1\n" TWO_RUNS(128)
        "add %[w], %[w], #256\n add %[x], %[x], #256\n b.ne 1b\n"
        LOAD_FOUR(16, 17, 18, 19, scales, 0) LOAD_FOUR(20, 21, 22, 23, tokens, 32)
        TWO_PAIRS(0, 1, 2, 3, 4, 5, 6, 7, 0, 20.4s, 21.4s, 20.s[0], 20.s[1], 20.s[2], 20.s[3])
        TWO_PAIRS(8, 9, 10, 11, 12, 13, 14, 15, 128, 22.4s, 23.4s, 21.s[0], 21.s[1], 21.s[2], 21.s[3])
        : [w] "+&r"(w), [x] "+&r"(x), [blocks] "+&r"(blocks)
        : [sums] "r"(sums), [scales] "r"(strip->scales), [tokens] "r"(tokens)
        : "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17",
          "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31", "cc", "memory");
}

#undef PRODUCT
#undef PAIR
#undef LOAD
#undef STORE
#undef MLA
