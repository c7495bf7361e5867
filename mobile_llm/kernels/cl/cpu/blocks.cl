// Quantised weights times q8 blocks, exactly. One block of VECTOR rows is unpacked into registers, then meets all the
// tokens, TOGETHER at a time. Each token's float arithmetic is the same however many there are, and so are its bits.

#define LARGEST_QUANT (SIGNED ? 128 : ((1 << (LOW_BITS + HIGH_BITS)) - 1) << LOWEST_BIT)
#define STEP_LINES CEIL_DIV(WORDS * VECTOR * 4, 64)

// Zen 5 acts as if it dropped the requests that find its queue full, and amid arithmetic each lost line costs a whole
// trip to memory. Asking twice gains a tenth, except in the short loops of plain 4-bit types, where it loses a little.
// Each stream of a pair moves half as fast. Two matrices that take turns need their lines to last in the L2 cache.
INLINE void ask_for(const char *line) {
    if (GATED && !PAIRED) return __builtin_prefetch(line + 7168, 0, 2);
#ifdef __x86_64__
    if (SLOT_BITS || LOW_BITS + HIGH_BITS > 4) stream_line(line, PAIRED ? 3584 : 6144), stream_line(line, PAIRED ? 5120 : 9216);
    else stream_line(line, PAIRED ? 4096 : 7168);
#else
    stream_line(line, PAIRED ? AHEAD / 2 : AHEAD);
#endif
}

// Requests are spread evenly over the 8 words of each block. Where the block is not a constant, each asks for as many.
INLINE void fetch_share(CURSOR at, uint block, int j, int written_out) {
    int lines = written_out ? STEP_LINES : CEIL_DIV(STEP_LINES, BLOCKS), parts = written_out ? 8 * BLOCKS : 8;
    int part = written_out ? 8 * block + j : j, first = part * lines / parts, end = (part + 1) * lines / parts;
    const char *from = (const char *)at + (written_out ? 0 : block * lines * 64);
    EACH_OF(i, CEIL_DIV(lines, parts), if (first + i < end) ask_for(from + 64 * (first + i)))
}

INLINE void unpack_block(words *q, WEIGHTS weights, CURSOR at, uint block, int written_out) {
    EACH_OF(j, 8, fetch_share(at, block, j, written_out); q[j] = quants(weights, at, block, j))
}

// Products take the quants' offset back, each way exactly. Where a conversion is slower than a sum, they start from the
// bits of ROUNDER, and so are floats as they stand. Where an integer is slow to reach a vector, the float sum serves.
#if OFFSET && defined(SLOW_CONVERSION)
#define products_start(sum) (as_int(ROUNDER) - OFFSET * (sum))
#define products_to_floats(products, float_sum) (as_floats(products) - ROUNDER)
#elif OFFSET && GROUPS == 1 && defined(SLOW_BROADCAST)
#define products_start(sum) 0
#define products_to_floats(products, float_sum) MAD((floats)(float_sum), (floats)-OFFSET, to_floats(products))
#else
#define products_start(sum) (-OFFSET * (sum))
#define products_to_floats(products, float_sum) to_floats(products)
#endif

// `metadata` is the end of a q8 block: its scale and sums.
INLINE int group_sum(uint4 metadata, int group) {
    return GROUPS == 1 ? (int)metadata.y : group ? (int)(metadata.y - metadata.z) : (int)metadata.z;
}

INLINE floats add_block(floats sums, const ints *products, const floats *scales, const floats *minima, uint4 metadata) {
    floats part = products_to_floats(products[0], as_float(metadata.w)) * scales[0];
    if (GROUPS == 2) part = MAD(products_to_floats(products[GROUPS - 1], 0.0f), scales[GROUPS - 1], part);
#pragma unroll
    for (int g = 0; g < GROUPS * HAS_MINIMUM; g++)
        part = MAD(minima[g], (floats)(GROUPS == 1 ? as_float(metadata.w) : (float)group_sum(metadata, g)), part);
    return MAD(part, (floats)as_float(metadata.x), sums);
}

// For a constant number of tokens, up to 4.
INLINE void add_tokens(floats *sums, const words *q, const floats *scales, const floats *minima, const uint4 *x, int tokens) {
    ints products[4][GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        ints part[4];
        EACH_TOKEN(i, tokens, part[i] = products_start(group_sum(x[3 * i + 2], g)))
        dot_tokens(part, tokens, q + g * 4, 8 / GROUPS, (const uint *)x + g * 4, LARGEST_QUANT);
        EACH_TOKEN(i, tokens, products[i][g] = part[i])
    }
    EACH_TOKEN(i, tokens, sums[i] = add_block(sums[i], products[i], scales, minima, x[3 * i + 2]))
}

// `count` is a constant.
INLINE void multiply_block(floats *sums, WEIGHTS weights, CURSOR at, int block, const uint4 *x, int count) {
    words q[8];
    floats scales[GROUPS], minima[GROUPS];
    unpack_block(q, weights, at, block, 1);
    block_scales(scales, minima, weights, at, block);
    int tokens = MIN(count, TOGETHER);
    EACH_TOKEN(i, count / tokens, add_tokens(sums + i * tokens, q, scales, minima, x + 3 * i * tokens, tokens))
#ifdef SETTLES
    EACH_TOKEN(t, count, sums[t] = settled(sums[t]))
#endif
}

// For a constant `count` of up to 4 tokens, whose sums stay in registers.
INLINE void multiply_in_registers(floats *sums, WEIGHTS weights, CURSOR at, const uint4 *x, int count) {
    floats own[4];
    EACH_TOKEN(t, count, own[t] = 0.0f)
#pragma nounroll
    for (int step = 0; step < STEPS; step++, at += NEXT_STEP, x += BLOCKS * Q8_TOKENS * 3)
        EACH_OF(block, BLOCKS, multiply_block(own, weights, at, block, x + block * Q8_TOKENS * 3, count))
    EACH_TOKEN(t, count, sums[t * VECTORS] = own[t])
}

INLINE void multiply_in_memory(floats *sums, WEIGHTS weights, CURSOR at, const uint4 *x, int count) {
    floats own[TOKENS], scales[BLOCKS * GROUPS], minima[BLOCKS * GROUPS];
    for (int t = 0; t < count; t += TOGETHER) EACH_OF(i, TOGETHER, own[t + i] = 0.0f)
#pragma nounroll
    for (int step = 0; step < STEPS; step++, at += NEXT_STEP) {
        EACH_OF(block, BLOCKS, block_scales(scales + block * GROUPS, minima + block * GROUPS, weights, at, block))
#pragma nounroll
        for (uint block = 0; block < BLOCKS; block++, x += Q8_TOKENS * 3) {
            words q[8];
            unpack_block(q, weights, at, block, 0);
#pragma nounroll
            for (long t = 0; t < count; t += TOGETHER) add_tokens(own + t, q, scales + block * GROUPS, minima + block * GROUPS, x + 3 * t, TOGETHER);
        }
    }
    for (int t = 0; t < count; t++) sums[t * VECTORS] = own[t];
}

KERNEL void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
#pragma nounroll
    for (int v = 0; v < VECTORS; v++) {
        CURSOR at = first_step(row_within(row + v * VECTOR, rows));
        if (TOKENS == 1) multiply_in_registers(sums + v, weights, at, x_q8 + 3 * first, 1);
        else if (TOKENS <= 16 && count <= 2) multiply_in_registers(sums + v, weights, at, x_q8 + 3 * first, 2);
        else if (TOKENS <= 16 && count <= 4) multiply_in_registers(sums + v, weights, at, x_q8 + 3 * first, 4);
        else multiply_in_memory(sums + v, weights, at, x_q8 + 3 * first, count);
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
        for (int step = 0; step < STEPS; step++, at += NEXT_STEP, other += NEXT_STEP, x += BLOCKS * Q8_TOKENS * 3) {
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                multiply_block(own, weights, at, block, x + block * Q8_TOKENS * 3, 1);
                multiply_block(own + 1, others, other, block, x + block * Q8_TOKENS * 3, 1);
            }
        }
        sums[v] = own[0], other_sums[v] = own[1];
    }
}
