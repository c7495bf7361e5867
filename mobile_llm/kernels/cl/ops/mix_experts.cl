// SIZE values of a token: the weighted sum of its choices' rows, always in the order of their ranks.

KERNEL void mix_experts(GROUP_IDS global const int *choices, global const float *weights, global const float *rows,
                        int row_stride, global float *out, int out_stride) {
    const int end = MIN((group_x + 1) * SIZE, WIDTH);
    for (int i = group_x * SIZE + lane * VECTOR; i < end; i += LANES * VECTOR) {
        floats sum = 0.0f;
        for (int choice = group_y * USED; choice < (group_y + 1) * USED; choice++) {
            const int row = {{ "choices[choice * TILE_WORDS + TILE_FIRST]" if SORTED else "choice" }};
            sum = MAD(load_floats(rows + row * row_stride + i), (floats)weights[choice], sum);
        }
        global float *destination = out + group_y * out_stride + i;
        store_some(sum, destination, WIDTH - i);
    }
}
