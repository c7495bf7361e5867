// The functions of spans.cl for sdot and smmla: 8 rows times 8 tokens, in 16 registers of sums.
// With smmla a register of weights is 2 rows of 8 columns, and one of sums is [2 tokens][2 rows]. With sdot they are
// 4 rows of 4 columns, and 4 rows of a token. Either way sums[4 * a + b] belongs to the pair of tokens a.

// For rows 0 to 3 and 4 to 7: each byte of the ratio four times over, and likewise the offsets of each two rows.
typedef struct { uint4 low[2], high[2], offsets[4]; } Widener;

INLINE uint4 pick_bytes(uint4 from, uint4 indexes) {
    uint4 picked;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(picked) : "w"(from), "w"(indexes));
    return picked;
}

INLINE Widener widener_for(words ratio, words offset) {
    Widener by;
    uint4 firsts = (uint4)(0, 0x04040404, 0x08080808, 0x0C0C0C0C), halves = (uint4)(0x01000100, 0x01000100, 0x05040504, 0x05040504);
    EACH_OF(i, 2,
        by.low[i] = pick_bytes(i ? ratio.hi : ratio.lo, firsts); by.high[i] = pick_bytes(i ? ratio.hi : ratio.lo, firsts + 0x01010101u);
        EACH_OF(j, 2, by.offsets[2 * i + j] = pick_bytes(i ? offset.hi : offset.lo, halves + j * 0x08080808u)))
    return by;
}

// The ratio's low byte needs a 16-bit product. Its high byte adds whole units, modulo 256.
INLINE words widen_word(words bytes, const Widener *by) {
    uint4 first, second, a, b;
    __asm__("umull %0.8h, %4.8b, %6.8b; umull %1.8h, %5.8b, %7.8b; umull2 %2.8h, %4.16b, %6.16b; umull2 %3.8h, %5.16b, %7.16b\n"
            "addhn %0.8b, %0.8h, %10.8h; addhn %1.8b, %1.8h, %12.8h; addhn2 %0.16b, %2.8h, %11.8h; addhn2 %1.16b, %3.8h, %13.8h\n"
            "mla %0.16b, %4.16b, %8.16b; mla %1.16b, %5.16b, %9.16b"
            : "=&w"(first), "=&w"(second), "=&w"(a), "=&w"(b)
            : "w"(bytes.lo), "w"(bytes.hi), "w"(by->low[0]), "w"(by->low[1]), "w"(by->high[0]), "w"(by->high[1]),
              "w"(by->offsets[0]), "w"(by->offsets[1]), "w"(by->offsets[2]), "w"(by->offsets[3]));
    return (words)(first, second);
}

INLINE void store_run(Strip *strip, int run, words first, words second) {
#ifdef I8MM
    pair_words(&first, &second);
    first = as_words(settled(as_floats(first))), second = as_words(settled(as_floats(second)));  // else clang uses the slower st2
#endif
    strip->codes[2 * run] = first, strip->codes[2 * run + 1] = second;
}

// For smmla: the scales for each b, then those times -ROUNDER, which is exact once their last two bits are gone.
INLINE void store_scales(Strip *strip, floats scales) {
#ifdef I8MM
    scales = as_floats(as_words(scales) & ~3u);
    strip->scales[0] = scales.s01012323, strip->scales[1] = scales.s45456767;
    strip->scales[2] = strip->scales[0] * -ROUNDER, strip->scales[3] = strip->scales[1] * -ROUNDER;
#else
    strip->scales[0] = scales;
#endif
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
#define TWO_RUNS(at) \
    STRIP_RUN(16, 17, 18, 19, 20, 21, 22, 23, LOAD(24, 25, w, at + 64), LOAD(28, 29, x, at + 64), LOAD(26, 27, w, at + 96), LOAD(30, 31, x, at + 96)) \
    STRIP_RUN(24, 25, 26, 27, 28, 29, 30, 31, LOAD(16, 17, w, at + 128), LOAD(20, 21, x, at + 128), LOAD(18, 19, w, at + 160), LOAD(22, 23, x, at + 160))

// The integer sums start from the bits of ROUNDER, and so are floats as they stand: a conversion would take twice as
// long as a product. SCALE takes 8 registers of them to the float sums; v16 to v19 have the rows' scales, and v20 to
// v23 the tokens'.
#define LOAD_FOUR(a, b, c, d, from, at) LOAD(a, b, from, at) LOAD(c, d, from, at + 32)
#define STORE_FOUR(a, d) "st1 {v" #a ".4s - v" #d ".4s}, [%[to]], #64\n"
#define FOUR(op, t0, t1, t2, t3, a0, a1, a2, a3, b0, b1, b2, b3) \
    #op " v" #t0 ".4s, v" #a0 ".4s, v" #b0 "\n" #op " v" #t1 ".4s, v" #a1 ".4s, v" #b1 "\n" \
    #op " v" #t2 ".4s, v" #a2 ".4s, v" #b2 "\n" #op " v" #t3 ".4s, v" #a3 ".4s, v" #b3 "\n"
#ifdef I8MM
// These cores are short of vector pipes, so loads set up the sums, and the product that also takes ROUNDER off.
#define START(a, b, c, d) LOAD(a, b, tokens, 0) LOAD(c, d, tokens, 0)
#define SCALE(a, b, c, d, e, f, g, h, at, pair, next, t0, t1, t2, t3) \
    LOAD_FOUR(24, 25, 26, 27, scales, 64) LOAD_FOUR(28, 29, 30, 31, scales, 64) \
    FOUR(fmla, 24, 25, 26, 27, a, b, c, d, 16.4s, 17.4s, 18.4s, 19.4s) LOAD_FOUR(a, b, c, d, sums, at) \
    FOUR(fmla, 28, 29, 30, 31, e, f, g, h, 16.4s, 17.4s, 18.4s, 19.4s) LOAD_FOUR(e, f, g, h, sums, at + 64) \
    FOUR(fmla, a, b, c, d, 24, 25, 26, 27, pair, pair, pair, pair) FOUR(fmla, e, f, g, h, 28, 29, 30, 31, next, next, next, next) \
    STORE_FOUR(a, d) STORE_FOUR(e, h)
#define BEFORE_START
#define BEFORE_SCALE LOAD_FOUR(16, 17, 18, 19, scales, 0) LOAD_FOUR(20, 21, 22, 23, tokens, 32)
#else
// These are short of loads. v24, and later v18, has ROUNDER.
#define START(a, b, c, d) "mov v" #a ".16b, v24.16b; mov v" #b ".16b, v24.16b; mov v" #c ".16b, v24.16b; mov v" #d ".16b, v24.16b\n"
#define SCALE(a, b, c, d, e, f, g, h, at, pair, next, t0, t1, t2, t3) \
    FOUR(fsub, a, b, c, d, a, b, c, d, 18.4s, 18.4s, 18.4s, 18.4s) LOAD_FOUR(24, 25, 26, 27, sums, at) \
    FOUR(fsub, e, f, g, h, e, f, g, h, 18.4s, 18.4s, 18.4s, 18.4s) LOAD_FOUR(28, 29, 30, 31, sums, at + 64) \
    FOUR(fmul, a, b, c, d, a, b, c, d, 16.4s, 17.4s, 16.4s, 17.4s) FOUR(fmul, e, f, g, h, e, f, g, h, 16.4s, 17.4s, 16.4s, 17.4s) \
    FOUR(fmla, 24, 25, 26, 27, a, b, c, d, t0, t0, t1, t1) FOUR(fmla, 28, 29, 30, 31, e, f, g, h, t2, t2, t3, t3) \
    STORE_FOUR(24, 27) STORE_FOUR(28, 31)
#define BEFORE_START "ldr q24, [%[tokens]]\n"
#define BEFORE_SCALE "ldr q18, [%[tokens]]\n" LOAD(16, 17, scales, 0) LOAD(20, 21, tokens, 32)
#endif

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
    floats *to = sums;
    __asm__ volatile(
        BEFORE_START LOAD_FOUR(16, 17, 18, 19, w, 0) LOAD_FOUR(20, 21, 22, 23, x, 0)
        START(0, 1, 2, 3) START(4, 5, 6, 7) START(8, 9, 10, 11) START(12, 13, 14, 15)
        "1:\n" TWO_RUNS(0) "subs %w[blocks], %w[blocks], #1\n" TWO_RUNS(128)
        "add %[w], %[w], #256\n add %[x], %[x], #256\n b.ne 1b\n"
        BEFORE_SCALE
        SCALE(0, 1, 2, 3, 4, 5, 6, 7, 0, 20.4s, 21.4s, 20.s[0], 20.s[1], 20.s[2], 20.s[3])
        SCALE(8, 9, 10, 11, 12, 13, 14, 15, 128, 22.4s, 23.4s, 21.s[0], 21.s[1], 21.s[2], 21.s[3])
        : [w] "+&r"(w), [x] "+&r"(x), [blocks] "+&r"(blocks), [to] "+&r"(to)
        : [sums] "r"(sums), [scales] "r"(strip->scales), [tokens] "r"(tokens)
        : "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17",
          "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31", "cc", "memory");
}

#undef PRODUCT
#undef PAIR
#undef LOAD
#undef FOUR
#undef START
#undef SCALE
