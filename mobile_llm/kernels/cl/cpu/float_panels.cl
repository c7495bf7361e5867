// Prefill on F32, F16 and BF16 weights. A panel of the group's rows is converted to floats, and stays in the L1 cache
// while all the tokens go by. The sums of ACROSS vectors and DOWN tokens fill half of the registers.

#define PANEL 96  // columns
#if VECTOR == 8 && !defined(__aarch64__)
#define ACROSS 2
#define DOWN 4
#else
#define ACROSS 1
#define DOWN 8
#endif

INLINE void multiply_panel(floats *sums, const floats *panel, const float *x, int x_stride, int width) {
    floats own[DOWN][ACROSS];
    EACH_OF(t, DOWN, EACH_OF(v, ACROSS, own[t][v] = sums[t * VECTORS + v]))
#pragma nounroll
    for (const float *end = x + width; x < end; x += 4, panel += 4 * VECTORS) {
#ifdef __aarch64__  // a product takes its input from any lane
        uint4 four[DOWN];
        EACH_OF(t, DOWN, four[t] = *(const uint4 *)(x + t * (long)x_stride))
#define input(t, j) as_float(four[t][j])
#else
#define input(t, j) x[t * (long)x_stride + j]
#endif
        EACH_OF(j, 4, EACH_OF(t, DOWN,
            float value = input(t, j);
            EACH_OF(v, ACROSS, own[t][v] = MAD(panel[j * VECTORS + v], (floats)value, own[t][v]))))
    }
    EACH_OF(t, DOWN, EACH_OF(v, ACROSS, sums[t * VECTORS + v] = own[t][v]))
}

KERNEL void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
    floats panel[PANEL * VECTORS];  // [column][vector]
    for (int i = 0; i < CEIL_DIV(count, DOWN) * DOWN * VECTORS; i++) sums[i] = 0.0f;
#pragma nounroll
    for (int column = 0; column < COLS; column += PANEL) {
        int width = MIN(PANEL, STEPS * STEP - column);
#pragma nounroll
        for (int v = 0; v < VECTORS; v++) {
            CURSOR at = first_step(row_within(row + v * VECTOR, rows)) + column / STEP * NEXT_STEP;
#pragma nounroll
            for (int i = 0; i < width; i += STEP, at += NEXT_STEP) {
                EACH_OF(line, WORDS * VECTOR / 16, __builtin_prefetch((const char *)(at + PANEL / STEP * NEXT_STEP) + 64 * line, 0, 2))
                EACH_OF(j, STEP, panel[(i + j) * VECTORS + v] = weight(weights, at, j))
            }
        }
#pragma nounroll
        for (int t = 0; t < count; t += DOWN) {
            const float *x = x_floats + (first + t) * x_stride + column;
            EACH_OF(i, DOWN, EACH_OF(line, PANEL / 16, fetch_line(x + (DOWN + i) * (long)x_stride + 16 * line)))
#pragma nounroll
            for (int v = 0; v < VECTORS; v += ACROSS) multiply_panel(sums + t * VECTORS + v, panel + v, x, x_stride, width);
        }
    }
}
