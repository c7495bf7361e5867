// ops/conv.cl, one channel at a time. Each input goes into the ring of history first, and is read back from there.

KERNEL void conv(global const int *step, global const float *x, int x_at, int x_stride, global const float *weight,
                 global float *history, int page_word, global float *out, int out_stride) {
    const int sequence = get_group_id(1), start = get_group_id(0) * CHANNELS;
    for (int i = start + get_local_id(0); i < start + CHANNELS && i < WIDTH; i += LANES) {
        for (int token = sequence_start(sequence); token < sequence_end(sequence); token++) {
            const int position = token_entry(token, TOKEN_POSITION), ring = token_entry(token, page_word) * RING * PADDED + i;
            history[ring + position % RING * PADDED] = x[x_at + token * x_stride + i];
            float sum = 0.0f;
            for (int back = 0; back < TAPS && back <= position; back++) {
                sum += history[ring + (position - back) % RING * PADDED] * weight[(TAPS - 1 - back) * PADDED + i];
            }
            out[token * out_stride + i] = activate(sum, ACTIVATION);
        }
    }
}
