// ops/bound.cl, one value at a time.

KERNEL void bound(global const float *x, int x_at, int x_stride, float low, float high, RESULT) {
    const int token = get_group_id(1);
    for (int i = get_local_id(0); i < WIDTH; i += LANES) {
        out[token * out_stride + i] = fmin(fmax(x[x_at + token * x_stride + i], low), high);
    }
}
