// Causal convolution. A lane takes VECTOR channels through the tokens of one sequence, so nobody else touches their history.
// weight is [tap][PADDED]; a page of history is a ring, [position % RING][PADDED].

KERNEL void conv(GROUP_IDS global const int *step, global const float *x, int x_at, int x_stride,
                 global const float *weight, global float *history, int page_word, global float *out, int out_stride) {
    int first = sequence_start(group_y), count = sequence_end(group_y) - first, position = token_entry(first, TOKEN_POSITION);
    history += token_entry(first, page_word) * (RING * PADDED);
    x += first * x_stride, out += first * out_stride;
    for (int i = group_x * CHANNELS + lane * VECTOR; i < MIN(WIDTH, (group_x + 1) * CHANNELS); i += LANES * VECTOR) {
        floats window[TAPS];
#pragma unroll
        for (int tap = 1; tap < TAPS; tap++) {
            int earlier = position - TAPS + tap;
            window[tap] = earlier < 0 ? (floats)0.0f : load_floats(history + earlier % RING * PADDED + i);
        }
        for (int token = 0; token < count; token++) {
            floats sum = 0.0f;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                window[tap] = tap + 1 < TAPS ? window[(tap + 1) % TAPS] : load_floats(x + x_at + token * x_stride + i);
                sum = MAD(window[tap], load_floats(weight + tap * PADDED + i), sum);
            }
            store_floats(window[TAPS - 1], history + (position + token) % RING * PADDED + i);
            store_some(activate(sum, ACTIVATION), out + token * out_stride + i, WIDTH - i);
        }
    }
}
