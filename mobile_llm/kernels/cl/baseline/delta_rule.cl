// ops/delta_rule.cl, as its definition reads. A lane takes one value of one head, and leaves its column of the state,
// [group][key][lane], in memory. It has an index of its own for the first token that the stored state lacks.

{# Element i of the state before this token, decayed: the stored one, with the tokens that were kept out of it. #}
{% macro decayed() %}
float element = position ? state[i * LANES] : 0.0f;
for (int earlier = committed; earlier < token; earlier++) {
    const int at = (position - token + earlier) % RING * ENTRY_FLOATS;
    element = element * journal[at + VALUES + KEY_SIZE] + keys[k + (earlier - token) * k_stride + i] * journal[at + value];
}
element = element * decay;
{% endmacro %}

KERNEL void delta_rule(global const int *step, global const float *queries, int q_at, int q_stride,
                       global const float *keys, int k_at, int k_stride, global const float *v, int v_at, int v_stride,
                       global const float *alpha, int alpha_at, int alpha_stride,
                       global const float *beta, int beta_at, int beta_stride, global const float *a,
                       global const float *dt_bias, float eps, global float *pages, int page_word, int first_head,
                       int heads, global float *out, int out_stride) {
    const int group = get_group_id(0), sequence = get_group_id(1), head = first_head + group / GROUPS;
    const int value = group % GROUPS * LANES + get_local_id(0);
    if (value >= VALUE_SIZE) return;
    const int first = sequence_start(sequence), end = sequence_end(sequence), start = token_entry(first, TOKEN_POSITION);
    const int committed = end - first <= REVOCABLE ? first + 1 : end;
    pages += (token_entry(first, page_word) * heads + group / GROUPS) * HEAD_FLOATS;
    global float *state = pages + group % GROUPS * KEY_SIZE * LANES + get_local_id(0), *journal = pages + KEY_SIZE * VALUES;
    for (int at = start ? (int)journal[RING * ENTRY_FLOATS + value] % RING : 0; at != start % RING; at = (at + 1) % RING) {
        global const float *entry = journal + at * ENTRY_FLOATS;
        for (int i = 0; i < KEY_SIZE; i++) state[i * LANES] = state[i * LANES] * entry[VALUES + KEY_SIZE] + entry[VALUES + i] * entry[value];
    }
    for (int token = first; token < end; token++) {
        const int position = start + token - first;
        const int q = q_at + token * q_stride + head % KEY_HEADS * KEY_SIZE, k = k_at + token * k_stride + head % KEY_HEADS * KEY_SIZE;
        const float time_step = alpha[alpha_at + token * alpha_stride + head] + dt_bias[head];
        const float decay = exponential(a[head] * (fmax(time_step, 0.0f) + log1p(exponential(-fabs(time_step)))));
        float kk = eps, qq = eps, recalled = 0.0f, result = 0.0f;
        for (int i = 0; i < KEY_SIZE; i++) {
            {{ decayed() }}
            recalled += keys[k + i] * element;
            kk += keys[k + i] * keys[k + i];
            qq += queries[q + i] * queries[q + i];
        }
        const float wanted = v[v_at + token * v_stride + head * VALUE_SIZE + value];
        const float delta = (wanted - recalled / sqrt(kk)) * sigmoid(beta[beta_at + token * beta_stride + head]) / sqrt(kk);
        for (int i = 0; i < KEY_SIZE; i++) {
            {{ decayed() }}
            element = element + keys[k + i] * delta;
            result += queries[q + i] * element;
            if (token < committed) state[i * LANES] = element;
        }
        out[token * out_stride + head * VALUE_SIZE + value] = result / sqrt(qq * KEY_SIZE);
        if (token >= committed) {
            global float *entry = journal + position % RING * ENTRY_FLOATS;
            entry[value] = delta;
            entry[VALUES + KEY_SIZE] = decay;  // every lane writes the same, and so may read it back
            if (value == 0) for (int i = 0; i < KEY_SIZE; i++) entry[VALUES + i] = keys[k + i];
        }
    }
    journal[RING * ENTRY_FLOATS + value] = (float)((start + committed - first) % RING);
}
