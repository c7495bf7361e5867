// ops/mix_experts.cl, one value at a time. This family never sorts the choices.

KERNEL void mix_experts(global const int *choices, global const float *weights, global const float *rows, int row_stride,
                        global float *out, int out_stride) {
    const int token = get_group_id(1), start = get_group_id(0) * SIZE;
    for (int i = start + get_local_id(0); i < start + SIZE && i < WIDTH; i += LANES) {
        float sum = 0.0f;
        for (int rank = 0; rank < USED; rank++) sum += weights[token * USED + rank] * rows[(token * USED + rank) * row_stride + i];
        out[token * out_stride + i] = sum;
    }
}
