// Quantised weights times 2 to 16 tokens, exactly, with smmla. pair_tokens.cl has laid the tokens out.
// Each sum goes through the float operations of blocks.cl, and so has the bits that a single token gets there.
//
// Eight rows would need more registers than there are, so a pass takes 4 rows and up to 8 tokens along PASS columns.
// The other passes find those weights in the L1 cache. A register of weights is 2 rows of 8 columns, and a pair of
// tokens has two of sums, each [2 tokens][2 rows].

#define PASS 256
#define BLOCK_LINES CEIL_DIV(WORDS * VECTOR * 4, 2 * BLOCKS * 64)  // that each of two passes asks for
#define two_rows(four, i) ((i) ? (four).zwzw : (four).xyxy)

// The first 4 rows at `at`. What is worked out for the other 4 is never used, and clang leaves it out.
INLINE void unpack_block(uint4 *four_rows, WEIGHTS weights, CURSOR at, int block) {
    words q[8];
#if LOW_BITS == 4 && !HIGH_BITS  // nibbles are paired while they are half as many
    words packed[HEADER + 4];
    EACH_OF(i, 4, packed[HEADER + i] = word(HEADER + 4 * block + i))
    EACH_OF(i, 2, pair_words(packed + HEADER + 2 * i, packed + HEADER + 2 * i + 1))
    EACH_OF(i, 2, packed[HEADER + 2 * i + 1].lo = packed[HEADER + 2 * i].hi)
    EACH_OF(j, 8, q[j] = quants(packed, packed, 0, j))
#else
    EACH_OF(j, 8, q[j] = quants(weights, at, block, j))
    EACH_OF(i, 4, int j = i + i / 2 * 2; pair_words(q + j, q + j + 2); q[j + 2].lo = q[j].hi)
#endif
    EACH_OF(j, 8, four_rows[j] = q[j].lo)
}

// Products start from the bits of ROUNDER, and so are floats as they stand. `tokens` is 2 or 4.
INLINE void add_block(quad *sums, const uint4 *q, const floats *scales, const floats *minima, const TokenPair *x, int tokens) {
    quad parts[4];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        simd products[4];
        EACH_TOKEN(t, tokens, products[t] = x[t / 2].starts[g][t % 2])
#pragma unroll
        for (int run = 2 * g; run < 2 * g + 4 / GROUPS; run++)
            EACH_TOKEN(t, tokens, products[t] = smmla(products[t], x[t / 2].runs[run], as_sixteen(q[run / 2 * 4 + run % 2 + t % 2 * 2])))
        EACH_TOKEN(t, tokens,
            quad product = __builtin_astype(products[t], quad) - ROUNDER;
            parts[t] = g ? fused_quad(product, two_rows(scales[g].lo, t % 2), parts[t]) : product * two_rows(scales[g].lo, t % 2))
    }
#pragma unroll
    for (int g = 0; g < GROUPS * HAS_MINIMUM; g++)
        EACH_TOKEN(t, tokens, parts[t] = fused_quad(two_rows(minima[g].lo, t % 2), x[t / 2].sums[g], parts[t]))
    EACH_TOKEN(t, tokens, sums[t] = fused_quad(parts[t], x[t / 2].scales, sums[t]))
}

// `tokens` is 2, 4 or 8. `sums` are [token][half of the rows].
INLINE void add_pass(quad *sums, WEIGHTS weights, CURSOR at, int steps, const char *ahead, const TokenPair *x, int tokens) {
    quad own[8];
    EACH_OF(t, 8, if (t < tokens) own[t] = sums[2 * t])
#pragma nounroll
    for (; steps; steps--, at += NEXT_STEP, ahead += NEXT_STEP * sizeof *at, x += BLOCKS * PAIRS) {
        floats d = step_d, m = step_m;
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            uint4 q[8];
            floats scales[GROUPS], minima[GROUPS];
            // Here the last block's sums are finished and none of this one's loads has begun, or clang would spill. Where
            // there are registers to spare, two blocks overlap, which in-order cores need.
            if (block % 2 == 0 || tokens == 8 || (tokens == 4 && SLOT_BITS)) {
                __asm__ volatile("" : "+r"(at), "+r"(x));
                EACH_OF(t, 8, if (t < tokens) __asm__ volatile("" : "+w"(own[t])))
            }
            EACH_OF(i, BLOCK_LINES, __builtin_prefetch(ahead + 64 * (block * BLOCK_LINES + i), 0, 2))
            unpack_block(q, weights, at, block);
            scales_under(d, m, scales, minima, weights, at, block);
            add_block(own, q, scales, minima, x + block * PAIRS, MIN(tokens, 4));
            if (tokens == 8) add_block(own + 4, q, scales, minima, x + block * PAIRS + 2, 4);
        }
    }
    EACH_OF(t, 8, if (t < tokens) sums[2 * t] = own[t])
}

KERNEL void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
#pragma nounroll
    for (int v = 0; v < VECTORS; v++) {
        floats own[TOKENS];
        CURSOR at = first_step(row_within(row + v * VECTOR, rows));
        const TokenPair *x = (const TokenPair *)((const char *)x_q8 + PAIRS_AT);
        for (int t = 0; t < count; t += 4) EACH_OF(i, 4, own[t + i] = 0.0f)
#pragma nounroll
        for (int left = STEPS; left > 0; left -= PASS / STEP, at += PASS / STEP * NEXT_STEP, x += PASS / 32 * PAIRS) {
            int steps = STEPS % (PASS / STEP) ? MIN(left, PASS / STEP) : PASS / STEP;
#pragma nounroll
            for (int upper = 0; upper < 2; upper++) {
                CURSOR four_rows = (CURSOR)((const quad *)at + upper);
                const char *ahead = (const char *)at + 7168 + upper * BLOCKS * BLOCK_LINES * 64;
                quad *to = (quad *)own + upper;
                int t = 0;
#pragma nounroll
                for (; count - t > 6; t += 8) add_pass(to + 2 * t, weights, four_rows, steps, ahead, x + t / 2, 8);
                if (count - t > 2) add_pass(to + 2 * t, weights, four_rows, steps, ahead, x + t / 2, 4), t += 4;
                if (count > t) add_pass(to + 2 * t, weights, four_rows, steps, ahead, x + t / 2, 2);
            }
        }
        for (int t = 0; t < count; t += 2) {
            sums[t * VECTORS + v] = (floats)(own[t].s01, own[t + 1].s01, own[t].s45, own[t + 1].s45);
            sums[(t + 1) * VECTORS + v] = (floats)(own[t].s23, own[t + 1].s23, own[t].s67, own[t + 1].s67);
        }
    }
}
