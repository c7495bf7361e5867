// activation(gate) * x. A lane takes 32 values.

KERNEL void gate(GROUP_IDS global const float *x, int x_at, int x_stride, global const float *gates, int gates_at,
                 int gates_stride, RESULT) {
    x += x_at + group_y * x_stride;
    gates += gates_at + group_y * gates_stride;
    for (int block = lane * 32; block < WIDTH; block += LANES * 32) {
        floats values[PER_BLOCK];
#pragma unroll
        for (int v = 0; v < PER_BLOCK; v++) {
            int i = block + v * VECTOR, left = WIDTH % 32 ? WIDTH - i : 32;
            values[v] = activate(load_some(gates + i, left), ACTIVATION) * load_some(x + i, left);
        }
        emit(FORMS, values, group_y, block, WIDTH % 32 ? WIDTH - block : 32);
    }
}
