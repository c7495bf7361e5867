// One block of VECTOR rows is unpacked into registers, then meets all the tokens, TOGETHER at a time.

#define LARGEST_QUANT (SIGNED ? 128 : ((1 << (LOW_BITS + HIGH_BITS)) - 1) << LOWEST_BIT)

// Zen 5 acts as if it dropped the requests that find its queue full, and amid arithmetic each lost line costs a whole
// trip to memory. Asking twice gains a tenth, except in the short loops of plain 4-bit types, where it loses a little.
// Each stream of a pair moves half as fast.
INLINE void ask_for(const char *line) {
#ifdef __x86_64__
    if (SLOT_BITS || LOW_BITS + HIGH_BITS > 4) stream_line(line, PAIRED ? 3584 : 6144), stream_line(line, PAIRED ? 5120 : 9216);
    else stream_line(line, PAIRED ? 4096 : 7168);
#else
    stream_line(line, PAIRED ? AHEAD / 2 : AHEAD);
#endif
}

// The requests are spread evenly over the 8 * BLOCKS parts of a step.
INLINE void fetch_share(CURSOR at, int part) {
    int lines = CEIL_DIV(WORDS * VECTOR * 4, 64), first = part * lines / (8 * BLOCKS), end = (part + 1) * lines / (8 * BLOCKS);
    EACH_OF(i, CEIL_DIV(lines, 8 * BLOCKS), if (first + i < end) ask_for((const char *)at + 64 * (first + i)))
}

INLINE void multiply_block(floats *sums, WEIGHTS weights, CURSOR at, int block, const uint4 *x, int count) {
    words q[8];
#pragma unroll
    for (int j = 0; j < 8; j++) {
        fetch_share(at, block * 8 + j);
        q[j] = quants(weights, at, block, j);
    }
    floats scales[GROUPS], minima[GROUPS];
    block_scales(scales, minima, weights, at, block);
#pragma nounroll
    for (int t = 0; t < (TOKENS == 1 ? 1 : count); t += TOGETHER, x += 3 * TOGETHER) {
        ints products[TOGETHER][GROUPS];
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            ints part[TOGETHER];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) part[i] = -OFFSET * group_sum(x[3 * i + 2], g);
            dot_tokens(part, TOGETHER, q + g * 4, 8 / GROUPS, (const uint *)x + g * 4, LARGEST_QUANT);
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) products[i][g] = part[i];
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) sums[t + i] = add_block(sums[t + i], products[i], scales, minima, x[3 * i + 2]);
    }
#ifdef SETTLES
    if (TOKENS == 1) sums[0] = settled(sums[0]);
#endif
}

INLINE void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
#pragma nounroll
    for (int v = 0; v < VECTORS; v++) {
        floats own[TOKENS];
        for (int t = 0; t < count; t += TOGETHER) EACH_OF(i, TOGETHER, own[t + i] = 0.0f)
        CURSOR at = first_step(row_within(row + v * VECTOR, rows));
        const uint4 *x = x_q8 + 3 * first;
#pragma nounroll
        for (int step = 0; step < STEPS; step++, at += NEXT_STEP, x += BLOCKS * Q8_TOKENS * 3) {
            UNROLLED(UNROLL)
            for (int block = 0; block < BLOCKS; block++) multiply_block(own, weights, at, block, x + block * Q8_TOKENS * 3, count);
        }
        for (int t = 0; t < count; t++) sums[t * VECTORS + v] = own[t];
    }
}

// One token meets the same rows of two matrices, block by block: taken in turns, each would break the other's stream.
INLINE void multiply_pair(floats *sums, floats *other_sums, WEIGHTS weights, WEIGHTS others, int row, int rows, const uint4 *x_q8) {
#pragma nounroll
    for (int v = 0; v < VECTORS; v++) {
        CURSOR at = first_step(row_within(row + v * VECTOR, rows));
        CURSOR other = others + (at - weights);
        const uint4 *x = x_q8;
        floats own[2] = {0.0f, 0.0f};
#pragma nounroll
        for (int step = 0; step < STEPS; step++, at += NEXT_STEP, other += NEXT_STEP, x += BLOCKS * 3) {
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                multiply_block(own, weights, at, block, x + block * 3, 1);
                multiply_block(own + 1, others, other, block, x + block * 3, 1);
            }
        }
        sums[v] = own[0], other_sums[v] = own[1];
    }
}
