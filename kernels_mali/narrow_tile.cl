// 2 rows against 8 tokens, in 64 registers: only the quants under one scale are unpacked at a time. Absent tokens are
// skipped one by one, and the branches keep the compiler from holding several tokens' products at once.

#if GROUPS == 1
#define MEET_GROUP(t) MEET_RECORD(t, record_part)
#else
#define MEET_GROUP(t) { \
    uint4 facts = record_part(t, 2); \
    ints products = dot_half(q, 0, record_part(t, g), (ints)first_product(facts, g)); \
    sums[t] = add_group(sums[t], to_floats(products) * scales[g], minima[g], facts, g); \
}
#endif
#define MEET(t) if (t && count <= t) return; MEET_GROUP(t)

INLINE void multiply_group(STEP_ARGUMENTS, CURSOR body, int block, int i, int g) {
    words q[8];
    floats scales[GROUPS], minima[GROUPS];
    unpack_half(q, 0, weights, body, i, g, on_chip);
    if (GROUPS == 1) unpack_half(q, 4, weights, body, i, 1, on_chip);
    block_scales(scales, minima, weights, at, block);
    TIMES(TOKENS, MEET)
}

INLINE void multiply_step(STEP_ARGUMENTS) {
    EACH_BLOCK EACH_OF(g, GROUPS, multiply_group(sums, weights, at, x_records, x, cols, count, on_chip, body, block, i, g))
}
