// Activations times up to three matrices of any types: side by side, or if GATED, activation(first) * second.
// A group takes ROWS rows and TOKENS tokens. Its lanes are [slice of the columns][row lane];
// their sums meet in local memory. multiply_0 to multiply_2 are multiply.cl for each matrix's type.

#define VECTORS (ROWS / VECTOR)
#define ROW_LANES (LANES / SLICES)

// Leaves the group's sums in staged[slice][token][vector]. Rows past the end repeat the last ones.
#define STAGE(multiply, weights, rows) \
    for (int v = (uint)lane % ROW_LANES; v < VECTORS && count > 0; v += ROW_LANES) { \
        floats sums[TOKENS]; \
        int slice = (uint)lane / ROW_LANES, own = MIN(row + v * VECTOR, (rows - 1) & -VECTOR); \
        multiply(sums, weights, own, slice, cols, x_floats, x_stride, x_q8, token, count, on_chip); \
        keep(staged + slice * TOKENS * VECTORS + v, sums, count); \
        if (VECTORS == ROW_LANES) break; \
    }

INLINE void keep(local floats *staged, const floats *sums, int count) {
    for (int t = 0; t < (TOGETHER == TOKENS ? TOKENS : count); t += TOGETHER) {
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) staged[(t + i) * VECTORS] = sums[t + i];
    }
}

INLINE floats total(local const floats *staged) {
    floats sum = staged[0];
    for (int slice = 1; slice < SLICES; slice++) sum += staged[slice * TOKENS * VECTORS];
    return sum;
}

KERNEL void NAME(GROUP_IDS global const int *step, int count_at, int cols, INPUTS, RESULT, int column,
#if PARTS > 2
                 WEIGHTS weights_2, int rows_2,
#endif
#if PARTS > 1
                 WEIGHTS weights_1, int rows_1,
#endif
                 WEIGHTS weights_0, int rows_0, global const float *bias, float scale, float cap) {
#ifdef ON_CHIP
    local uint4 on_chip[ON_CHIP];
    start_group(on_chip);
#else
    local uint4 *on_chip = 0;
#endif
    local floats staged[SLICES * TOKENS * VECTORS];
    int token = TOKENS == Q8_TOKENS ? 0 : group_y * TOKENS, row = group_x * ROWS;
    int count = TOKENS == 1 ? 1 : MIN(step[count_at] - token, TOKENS);
#if GATED
    local floats gates[TOKENS * VECTORS];
#if PAIRED
    for (int v = 0; v < VECTORS; v++) {
        floats sums[2];
        multiply_pair_0(sums, weights_0, weights_1, MIN(row + v * VECTOR, (rows_0 - 1) & -VECTOR), cols, x_q8);
        gates[v] = activate(sums[0], ACTIVATION), staged[v] = sums[1];
    }
#else
    STAGE(multiply_0, weights_0, rows_0)
    sync();
    for (int i = lane; i < count * VECTORS; i += LANES) gates[i] = activate(total(staged + i), ACTIVATION);
    sync();
    STAGE(multiply_1, weights_1, rows_1)
    sync();
#endif
    for (int i = lane; i < count * VECTORS; i += LANES)
        gates[i] = IOTA < rows_0 - row - i % VECTORS * VECTOR ? gates[i] * total(staged + i) : (floats)0.0f;
    sync();
    for (int i = lane; i < count * (ROWS / 32); i += LANES) {
        floats values[PER_BLOCK];
#pragma unroll
        for (int v = 0; v < PER_BLOCK; v++) values[v] = gates[i * PER_BLOCK + v];
        int own = row + i % (ROWS / 32) * 32;
        if (own < rows_0) emit(FORMS, values, token + i / (ROWS / 32), column + own, rows_0 - own);
    }
#else
    int rows = rows_0, part = 0;
#if PARTS > 1
    if (row >= rows) row -= CEIL_DIV(rows, ROWS) * ROWS, column += rows, rows = rows_1, part = 1;
#endif
#if PARTS > 2
    if (row >= rows) row -= CEIL_DIV(rows, ROWS) * ROWS, column += rows, rows = rows_2, part = 2;
#endif
    int left = rows - row;
    column += row;
    if (part == 0) STAGE(multiply_0, weights_0, rows)
#if PARTS > 1
    else if (part == 1) STAGE(multiply_1, weights_1, rows)
#endif
#if PARTS > 2
    else STAGE(multiply_2, weights_2, rows)
#endif
    sync();
    for (int i = lane; i < count * VECTORS; i += LANES) {
        int own = (uint)i % VECTORS * VECTOR;
        if (own >= left) continue;
        floats value = total(staged + i) * scale;
        if (BIAS) value += load_floats(bias + column + own);
        if (SOFTCAP) value = softcap(value, cap);
        store_some(value, out + (token + (int)((uint)i / VECTORS)) * out_stride + column + own, left - own);
    }
#endif
}
