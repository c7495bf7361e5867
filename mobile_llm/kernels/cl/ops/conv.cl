// Causal convolution. A lane takes VECTOR channels through the tokens of one sequence, so nobody else touches their history.
// weight is [tap][PADDED]; a page of history is a ring, [position % RING][PADDED].

KERNEL void conv(GROUP_IDS global const int *step, global const float *x, int x_at, int x_stride,
                 global const float *weight, global float *history, int page_word, global float *out, int out_stride) {
    const int first = sequence_start(group_y), count = sequence_end(group_y) - first, position = token_entry(first, TOKEN_POSITION);
    history += token_entry(first, page_word) * (RING * PADDED);
    x += first * x_stride, out += first * out_stride;
    for (int i = group_x * CHANNELS + lane * VECTOR; i < MIN(WIDTH, (group_x + 1) * CHANNELS); i += LANES * VECTOR) {
        {% for back in range(1, TAPS) %}
        floats back{{ back }} = position < {{ back }} ? (floats)0.0f : load_floats(history + (position - {{ back }}) % RING * PADDED + i);
        {% endfor %}
        for (int token = 0; token < count; token++) {
            const floats back0 = load_floats(x + x_at + token * x_stride + i);
            floats sum = 0.0f;
            {% for tap in range(TAPS) %}
            sum = MAD(back{{ TAPS - 1 - tap }}, load_floats(weight + {{ tap }} * PADDED + i), sum);
            {% endfor %}
            {% for back in range(1, TAPS) | reverse %}
            back{{ back }} = back{{ back - 1 }};
            {% endfor %}
            store_floats(back0, history + (position + token) % RING * PADDED + i);
            sum = activate(sum, ACTIVATION);
            store_some(sum, out + token * out_stride + i, WIDTH - i);
        }
    }
}
