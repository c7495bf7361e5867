// ops/delta_rule.cl, as its definition reads. A lane takes one value of one head, and leaves its column of the state,
// [page][head][group][key][lane], in memory.

KERNEL void delta_rule(global const int *step, global const float *queries, int q_at, int q_stride,
                       global const float *keys, int k_at, int k_stride, global const float *v, int v_at, int v_stride,
                       global const float *alpha, int alpha_at, int alpha_stride,
                       global const float *beta, int beta_at, int beta_stride, global const float *a,
                       global const float *dt_bias, float eps, global float *states, int page_word, int first_head,
                       int heads, global float *out, int out_stride) {
    const int group = get_group_id(0), sequence = get_group_id(1), head = first_head + group / GROUPS;
    const int value = group % GROUPS * LANES + get_local_id(0);
    if (value >= VALUE_SIZE) return;
    for (int token = sequence_start(sequence); token < sequence_end(sequence); token++) {
        const int state = (token_entry(token, page_word) * heads * GROUPS + group) * KEY_SIZE * LANES + get_local_id(0);
        const int q = q_at + token * q_stride + head % KEY_HEADS * KEY_SIZE, k = k_at + token * k_stride + head % KEY_HEADS * KEY_SIZE;
        const float time_step = alpha[alpha_at + token * alpha_stride + head] + dt_bias[head];
        const float decay = exponential(a[head] * (fmax(time_step, 0.0f) + log1p(exponential(-fabs(time_step)))));
        float kk = eps, qq = eps, recalled = 0.0f, result = 0.0f;
        for (int i = 0; i < KEY_SIZE; i++) {
            states[state + i * LANES] = token_entry(token, TOKEN_POSITION) ? states[state + i * LANES] * decay : 0.0f;
            recalled += keys[k + i] * states[state + i * LANES];
            kk += keys[k + i] * keys[k + i];
            qq += queries[q + i] * queries[q + i];
        }
        const float wanted = v[v_at + token * v_stride + head * VALUE_SIZE + value];
        const float delta = (wanted - recalled / sqrt(kk)) * sigmoid(beta[beta_at + token * beta_stride + head]) / sqrt(kk);
        for (int i = 0; i < KEY_SIZE; i++) {
            states[state + i * LANES] += keys[k + i] * delta;
            result += queries[q + i] * states[state + i * LANES];
        }
        out[token * out_stride + head * VALUE_SIZE + value] = result / sqrt(qq * KEY_SIZE);
    }
}
