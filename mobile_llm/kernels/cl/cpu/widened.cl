// Prefill on quantised weights, by the method of widening.py. For each span, the group's rows are widened to int8
// strips, which stay in the L1 cache while all the tokens go by. The outliers' products are added last.

#define SPAN_STEPS (SPAN / STEP)
#define SPAN_GROUPS (SPAN / GROUP)
#define TOP_QUANT (((1 << (LOW_BITS + HIGH_BITS)) - 1) << LOWEST_BIT)
#define SIGNED_QUANTS (SIGNED && !BIASED)
#define KEPT_COLUMNS 64  // of exact weights: most outliers recur in the same few

// The bits of the largest magnitude that a group's weights can have.
INLINE ints peak_bits(floats scale, floats minimum) {
    if (!HAS_MINIMUM) return as_ints(scale * (float)(SIGNED ? 128 : MAX(ZERO, TOP_QUANT - ZERO))) & 0x7FFFFFFF;
    return max_ints(as_ints(minimum) & 0x7FFFFFFF, as_ints(MAD(scale, (floats)TOP_QUANT, minimum)) & 0x7FFFFFFF);
}

// One pass: the groups that are left and not quiet go into the strip, and the others weigh zero there.
// Returns whether any is still left. `peaks` are zero for the groups that are done.
INLINE int widen(Strip *strip, WEIGHTS weights, CURSOR at, int blocks, const floats *scales, const floats *minima, ints *peaks) {
    ints loudest = as_int(1e-20f), left = 0;
    EACH_OF(g, SPAN_GROUPS, loudest = max_ints(loudest, peaks[g]))
    // The bits of a float grow about as its logarithm, so `gaps` compares the loudest with the geometric mean.
    int gap = (as_int((float)QUIET_RATIO) - as_int(1.0f)) / SPAN_GROUPS;
    ints gaps = 0, far = (6 << 23) / SPAN_GROUPS;  // no one group counts for more than 64 times
    EACH_OF(g, SPAN_GROUPS, ints own = as_ints(as_words(loudest - peaks[g]) / SPAN_GROUPS); gaps += (own < far ? own : far) & (peaks[g] != 0))
    ints quiet = gaps > gap * blocks * GROUPS ? loudest - gap * SPAN_GROUPS : (ints)1;  // what is done is always below it
    floats inverse = (127.0f * 256.0f) / as_floats(loudest);
    store_scales(strip, as_floats(loudest) * (1.0f / 127.0f));
#pragma nounroll
    for (uint block = 0; block < blocks; block++) {
        CURSOR step = at + block / BLOCKS * NEXT_STEP;
        fetch_lines(at + SPAN_STEPS * NEXT_STEP, block, CEIL_DIV(SPAN_STEPS * WORDS * VECTOR * 4, 64 * SPAN / 32));
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            uint group = block * GROUPS + g;
            ints waits = peaks[group] < quiet;
            floats factor = as_floats(as_ints(inverse) & ~waits);
            left |= peaks[group] &= waits;
            words ratio = as_words(MAD(scales[group], factor, (floats)ROUNDER));  // only the low halves count
            words offset = (SIGNED_DOT ? 0x80u : 0x8080u) - ratio * (uint)(SIGNED ? 128 : ZERO);
            if (HAS_MINIMUM) offset += as_words(MAD(minima[group], factor, (floats)ROUNDER));
            Widener widener = widener_for(ratio, offset);
#pragma unroll
            for (int j = g * GROUP / 4; j < (g + 1) * GROUP / 4; j += 2) {
                words run[2];
                EACH_OF(i, 2, run[i] = widen_word(quants(weights, step, block % BLOCKS, j + i) ^ (SIGNED_QUANTS ? 0x80808080u : 0u), &widener))
                store_run(strip, block * 4 + j / 2, run[0], run[1]);
            }
        }
    }
    return largest_int_of(left) > 0;
}

INLINE void multiply_strips(floats *sums, const Strip *strips, int count, const char *tile, int tiles, int blocks) {
#pragma nounroll
    for (; tiles; tiles--, tile += TILE_BYTES, sums += VECTORS * TILE_TOKENS) {
        const char *next = tile + TILE_BYTES;
        Tokens tokens;
        prepare_tokens(&tokens, tile);
#pragma nounroll
        for (const Strip *strip = strips; strip < strips + count; strip++, next += TILE_TOKENS * SPAN / VECTORS) {
            if (VECTOR == 8) fetch_lines(next, 0, TILE_TOKENS * SPAN / VECTORS / 64);
            multiply_strip(sums + strip->sums_at, strip, tile, &tokens, blocks);
        }
    }
}

// One column's weights, exactly.
INLINE floats exact_column(WEIGHTS weights, CURSOR at, uint column) {
    uint block = column % STEP / 32, group = column % STEP / GROUP;
    at += column / STEP * NEXT_STEP;
    words top = quants(weights, at, block, column % 32 / 4) << (24 - column % 4 * 8);
    ints quant = SIGNED_QUANTS ? as_ints(top) >> 24 : as_ints(top >> 24) - OFFSET;
    floats scale = scale_of(step_d, weights, at, group);
    return HAS_MINIMUM ? MAD(to_floats(quant), scale, minimum_of(step_m, weights, at, group)) : to_floats(quant) * scale;
}

// Puts a tile's sums in the order of its tokens.
INLINE void by_token(floats *sums) {
    floats tile[VECTORS * TILE_TOKENS];
    EACH_OF(v, VECTORS, EACH_OF(t, TILE_TOKENS, tile[t * VECTORS + v] = token_sums(sums + v * TILE_TOKENS, t)))
    EACH_OF(i, VECTORS * TILE_TOKENS, sums[i] = tile[i])
}

INLINE void add_outliers(floats *sums, WEIGHTS weights, CURSOR *starts, int cols, const uint4 *spans, int first, int count) {
    floats columns[KEPT_COLUMNS][VECTORS];
    int kept[KEPT_COLUMNS];
    EACH_OF(i, KEPT_COLUMNS, kept[i] = -1)
#pragma nounroll
    for (int t = 0; t < count; t++, sums += VECTORS) {
        if (t % TILE_TOKENS == 0) by_token(sums);
        const Outlier *list = outliers_of(spans, Q8_TOKENS, cols, first + t), *last = list + list->column;
        if (last == list) continue;
        floats own[VECTORS];
        EACH_OF(v, VECTORS, own[v] = sums[v])
#pragma nounroll
        for (const Outlier *outlier = list + 1; outlier <= last; outlier++) {
            uint column = outlier->column, slot = (column + column / KEPT_COLUMNS) % KEPT_COLUMNS;
            if (kept[slot] != column) EACH_OF(v, VECTORS, columns[slot][v] = exact_column(weights, starts[v], column))
            kept[slot] = column;
            EACH_OF(v, VECTORS, own[v] = MAD(columns[slot][v], (floats)outlier->value, own[v]))
        }
        EACH_OF(v, VECTORS, sums[v] = own[v])
    }
}

// Until the end, the sums are [tile of tokens][vector][TILE_TOKENS].
KERNEL void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
    Strip strips[VECTORS];
    CURSOR starts[VECTORS];
    int tiles = CEIL_DIV(count, TILE_TOKENS);
    EACH_OF(v, VECTORS, starts[v] = first_step(row_within(row + v * VECTOR, rows)))
    for (int i = 0; i < tiles * VECTORS; i++) EACH_OF(t, TILE_TOKENS, sums[i * TILE_TOKENS + t] = 0.0f)
#pragma nounroll
    for (int span = 0; span * SPAN < cols; span++) {
        int blocks = MIN(SPAN, cols - span * SPAN) / 32, made = 0;
#pragma nounroll
        for (int v = 0; v < VECTORS; v++) {
            CURSOR at = starts[v] + span * SPAN_STEPS * NEXT_STEP;
            floats scales[SPAN_GROUPS], minima[SPAN_GROUPS];
            ints peaks[SPAN_GROUPS];
#pragma unroll
            for (int block = 0; block < SPAN / 32; block++) {  // past the row's end, the first step stands in
                int there = SPAN_STEPS == 1 || block / BLOCKS * BLOCKS < blocks;
                block_scales(scales + block * GROUPS, minima + block * GROUPS, weights, there ? at + block / BLOCKS * NEXT_STEP : at, block % BLOCKS);
            }
            EACH_OF(g, SPAN_GROUPS, peaks[g] = peak_bits(scales[g], minima[g]))
            if (blocks < SPAN / 32) for (int g = blocks * GROUPS; g < SPAN_GROUPS; g++) peaks[g] = 0;
            for (int left = 1; left;) {
                strips[made].sums_at = v * TILE_TOKENS;
                left = widen(strips + made++, weights, at, blocks, scales, minima, peaks);
                if (made < VECTORS && (left || v < VECTORS - 1)) continue;
                multiply_strips(sums, strips, made, tile_of(x_q8, Q8_TOKENS, span, first), tiles, blocks);
                made = 0;
            }
        }
    }
    add_outliers(sums, weights, starts, cols, x_q8, first, count);
}
