// ops/gate.cl, one value at a time.

KERNEL void gate(global const float *x, int x_at, int x_stride, global const float *gates, int gates_at, int gates_stride,
                 RESULT) {
    const int token = get_group_id(1), start = get_group_id(0) * SIZE;
    for (int i = start + get_local_id(0); i < start + SIZE && i < WIDTH; i += LANES) {
        const float gate = gates[gates_at + token * gates_stride + i / RUN];
        out[token * out_stride + i] = activate(gate, ACTIVATION){{ " * x[x_at + token * x_stride + i]" if GATED }};
    }
}
