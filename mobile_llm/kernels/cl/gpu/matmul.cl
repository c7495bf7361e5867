// Many tokens times one matrix. A group takes ROWS rows; its lanes are [token lane][row lane], and each keeps its sums
// to itself, so the local memory that limits how many groups run at once is the tile's alone.

KERNEL void NAME(global const int *step, int count_at, int cols, INPUTS, RESULT, int column, WEIGHTS weights, int rows,
                 global const float *bias, float scale, float cap) {
    local uint4 on_chip[ON_CHIP];
    start_group(on_chip);
    int token = (group_y * TOKEN_LANES + (uint)lane / (ROWS / VECTOR)) * TOKENS, count = step[count_at] - token;
    int row = group_x * ROWS + (uint)lane % (ROWS / VECTOR) * VECTOR;
    if (!STAGED && (count <= 0 || row >= rows)) return;  // with staging, every lane helps to fetch
    floats sums[TOKENS];
    multiply_0(sums, weights, MIN(row, (rows - 1) & -VECTOR), 0, cols, x_floats, x_stride, x_q8, token, count, on_chip);
    if (row >= rows) return;
    floats added = BIAS ? load_floats(bias + column + row) : (floats)0.0f;
    out += token * out_stride + column + row;
#define STORE(t) if (t < count) store_some(sums[t] * scale + added, out + t * out_stride, rows - row)
    TIMES(TOKENS, STORE)
}
