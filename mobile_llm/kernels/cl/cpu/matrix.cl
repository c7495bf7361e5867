// Activations times up to three matrices of any types: side by side, or if GATED, activation(first) * second.
// A group takes ROWS rows and TOKENS tokens. multiply_0 to multiply_2 give the sums of each matrix, as [token][vector].
// If ROUTED, the matrices are experts, and `step` is a list of tiles (compiler/tiles.py).

// activation(gate) * x. Beside the noise of widened weights, an exponential within 1e-4 will do, at half the cost.
INLINE floats gated(floats gate, floats x) {
    if (!WIDENED || ACTIVATION != ACTIVATION_silu) return activate(gate, ACTIVATION) * x;
    floats power = max_floats(min_floats(gate * -1.44269504f, (floats)100.0f), (floats)-100.0f);
    floats whole = power + ROUNDER, f = power - (whole - ROUNDER);
    floats p = MAD(MAD(MAD(f, (floats)0.05517167f, (floats)0.24261113f), f, (floats)0.69326099f), f, (floats)0.99992807f);
    return gate * x / (1.0f + as_floats(as_words(p) + (as_words(whole) << 23)));
}

KERNEL void NAME(GROUP_IDS const int *step, int count_at, int cols, INPUTS, RESULT, int column,
#if PARTS > 2
                 WEIGHTS weights_2, int rows_2,
#endif
#if PARTS > 1
                 WEIGHTS weights_1, int rows_1,
#endif
                 WEIGHTS weights_0, int rows_0, const float *bias, float scale, float cap
#if ROUTED
                 , int source_word, int source_step, int result_step, int first_slot, int end_slot, int slot_rows
#endif
) {
    floats sums[TOKENS * VECTORS];
    int row = group_x * ROWS;
#if ROUTED
    const int *tile = step + group_z * TILE_WORDS;
    if (!tile[TILE_ROWS] || tile[TILE_SLOT] < first_slot || tile[TILE_SLOT] >= end_slot) return;
    int first = tile[source_word] * source_step, count = TOKENS == 1 ? 1 : tile[TILE_ROWS];
    int moved = tile[TILE_FIRST] * result_step - first, skipped = (tile[TILE_SLOT] - first_slot) * slot_rows;
    out += moved * out_stride, q8 += moved * Q8_WORDS;
    row += skipped, rows_0 += skipped, column -= skipped;
#else
    int first = TOKENS < Q8_TOKENS ? group_y * TOKENS : 0;
    int count = TOKENS == 1 ? 1 : MIN(step[count_at] - first, TOKENS);
#endif
#if GATED
    floats gates[TOKENS * VECTORS];
#if PAIRED
    multiply_pair_0(gates, sums, weights_0, weights_1, row, rows_0, x_q8);
#else
    multiply_0(gates, weights_0, row, rows_0, cols, x_floats, x_stride, x_q8, first, count);
    multiply_1(sums, weights_1, row, rows_0, cols, x_floats, x_stride, x_q8, first, count);
#endif
#pragma nounroll
    for (uint i = 0; i < count * (ROWS / 32); i++) {
        int own = row + i % (ROWS / 32) * 32, left = rows_0 - own;
        floats values[PER_BLOCK];
        EACH_OF(v, PER_BLOCK, values[v] = gated(gates[i * PER_BLOCK + v], sums[i * PER_BLOCK + v]))
        if (left < 32) EACH_OF(v, PER_BLOCK, values[v] = IOTA < left - v * VECTOR ? values[v] : (floats)0.0f)
        if (left > 0) emit(FORMS, values, first + i / (ROWS / 32), column + own, left);
    }
#else
    int rows = rows_0, part = 0;
#if PARTS > 1
    if (row >= rows) row -= CEIL_DIV(rows, ROWS) * ROWS, column += rows, rows = rows_1, part = 1;
#endif
#if PARTS > 2
    if (row >= rows) row -= CEIL_DIV(rows, ROWS) * ROWS, column += rows, rows = rows_2, part = 2;
#endif
    if (part == 0) multiply_0(sums, weights_0, row, rows, cols, x_floats, x_stride, x_q8, first, count);
#if PARTS > 1
    else if (part == 1) multiply_1(sums, weights_1, row, rows, cols, x_floats, x_stride, x_q8, first, count);
#endif
#if PARTS > 2
    else multiply_2(sums, weights_2, row, rows, cols, x_floats, x_stride, x_q8, first, count);
#endif
    column += row;
#pragma nounroll
    for (uint i = 0; i < count * VECTORS; i++) {
        int own = i % VECTORS * VECTOR, left = rows - row - own;
        if (left <= 0) continue;
        floats value = sums[i] * scale;
        if (BIAS) value += load_floats(bias + column + own);
        if (SOFTCAP) value = softcap(value, cap);
        store_some(value, out + (first + i / VECTORS) * out_stride + column + own, left);
    }
#endif
}
