// activation(gate), times x if GATED, for SIZE values of a token. Each gate serves RUN values.
// They pass through local memory to the lanes that emit 32 each.

// The gates of the vector that begins at value i.
INLINE floats gates_from(global const float *gates, int i, int left) {
    if (RUN == 1) return load_some(gates + i, left);
    floats own = gates[MIN(i, WIDTH - 1) / RUN];
    for (int gate = i / RUN + 1; RUN % VECTOR && gate * RUN < MIN(i + VECTOR, WIDTH); gate++)
        own = IOTA + i >= gate * RUN ? (floats)gates[gate] : own;
    return own;
}

KERNEL void gate(GROUP_IDS global const float *x, int x_at, int x_stride, global const float *gates, int gates_at,
                 int gates_stride, RESULT) {
    local floats staged[SIZE / VECTOR];
    int start = group_x * SIZE, size = MIN(SIZE, CEIL_DIV(WIDTH, 32) * 32 - start);
    x += x_at + group_y * x_stride + start;
    gates += gates_at + group_y * gates_stride;
    for (int v = lane; v * VECTOR < size; v += LANES) {
        int i = v * VECTOR, left = WIDTH % 32 ? WIDTH - start - i : 32;
        floats value = activate(gates_from(gates, start + i, left), ACTIVATION);
        staged[v] = GATED ? value * load_some(x + i, left) : IOTA < left ? value : (floats)0.0f;
    }
    sync();
    for (int block = lane; block * 32 < size; block += LANES) {
        floats values[PER_BLOCK];
        EACH_OF(v, PER_BLOCK, values[v] = staged[block * PER_BLOCK + v])
        emit(FORMS, values, group_y, start + block * 32, WIDTH % 32 ? WIDTH - start - block * 32 : 32);
    }
}
