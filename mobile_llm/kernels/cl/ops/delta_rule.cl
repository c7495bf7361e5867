// The gated delta rule. A group takes COLUMNS vectors of one head's values through a sequence's tokens. Its lanes are
// [slice of the keys][column], and hold their part of the state, [page][head][group][key][column], in registers.
// With S' the state after a token, q S' = decay * (q S) + (q . k) * delta, so one pass over S gives both products.

#define COLUMNS (LANES / SLICES)
#define OWN_KEYS (KEY_SIZE / SLICES)

// log(1 + e^x) = max(x, 0) + 2 atanh(z), where z = e / (2 + e) <= 1/3 for e = e^-|x|.
INLINE floats softplus(floats x) {
    floats e = exponential(min_floats(x, -x)), z = e / (2.0f + e), series = 0.0f;
#pragma unroll
    for (int n = 13; n > 0; n -= 2) series = MAD(series, z * z, (floats)(2.0f / n));
    return MAD(series, z, max_floats(x, (floats)0.0f));
}

KERNEL void delta_rule(GROUP_IDS global const int *step, global const float *queries, int q_at, int q_stride,
                       global const float *keys, int k_at, int k_stride, global const float *v, int v_at, int v_stride,
                       global const float *alpha, int alpha_at, int alpha_stride,
                       global const float *beta, int beta_at, int beta_stride, global const float *a,
                       global const float *dt_bias, float eps, global floats *states, int page_word, int first_head,
                       int heads, global float *out, int out_stride) {
    local floats key_sums[LANES], query_sums[LANES];
    local float lengths[3 * SLICES];
    int head = first_head + group_x / GROUPS, slice = lane / COLUMNS;
    int value = (group_x % GROUPS * COLUMNS + lane % COLUMNS) * VECTOR, key = head % KEY_HEADS * KEY_SIZE + slice * OWN_KEYS;
    int place = head * VALUE_SIZE + value;
    int first = sequence_start(group_y), end = sequence_end(group_y), position = token_entry(first, TOKEN_POSITION);
    states += ((token_entry(first, page_word) * heads * GROUPS + group_x) * KEY_SIZE + slice * OWN_KEYS) * COLUMNS + lane % COLUMNS;
    floats state[OWN_KEYS];
    UNROLLED(UNROLL)
    for (int i = 0; i < OWN_KEYS; i++) state[i] = position ? states[i * COLUMNS] : (floats)0.0f;
    for (int token = first; token < end; token++) {
        global const float *q = queries + (q_at + token * q_stride + key), *k = keys + (k_at + token * k_stride + key);
        floats by_key[2], by_query[2];  // two chains each, to hide the adder's delay
        by_key[0] = by_key[1] = by_query[0] = by_query[1] = 0.0f;
        UNROLLED(UNROLL)
        for (int i = 0; i < OWN_KEYS; i++) {
            by_key[i % 2] = MAD(state[i], (floats)k[i], by_key[i % 2]);
            by_query[i % 2] = MAD(state[i], (floats)q[i], by_query[i % 2]);
        }
        sync();
        key_sums[lane] = by_key[0] + by_key[1], query_sums[lane] = by_query[0] + by_query[1];
        lengths[3 * slice] = inner_product(k, k, OWN_KEYS);
        lengths[3 * slice + 1] = inner_product(q, q, OWN_KEYS);
        lengths[3 * slice + 2] = inner_product(q, k, OWN_KEYS);
        sync();
        floats ks = 0.0f, qs = 0.0f;
        float kk = eps, qq = eps, qk = 0.0f;
        local const float *three = lengths;
        for (int from = lane % COLUMNS; from < LANES; from += COLUMNS, three += 3) {
            ks += key_sums[from], qs += query_sums[from];
            kk += three[0], qq += three[1], qk += three[2];
        }
        float k_factor = 1.0f / root(kk), q_factor = 1.0f / root(qq * KEY_SIZE);
        floats decay = exponential(a[head] * softplus((floats)(alpha[alpha_at + token * alpha_stride + head] + dt_bias[head])));
        floats rate = sigmoid((floats)beta[beta_at + token * beta_stride + head]);
        floats delta = (load_some(v + (v_at + token * v_stride + place), VALUE_SIZE - value) - ks * decay * k_factor) * rate * k_factor;
        UNROLLED(UNROLL)
        for (int i = 0; i < OWN_KEYS; i++) state[i] = MAD(delta, (floats)k[i], state[i] * decay);
        if (slice == 0) store_some(MAD(delta, (floats)qk, qs * decay) * q_factor, out + (token * out_stride + place), VALUE_SIZE - value);
    }
    UNROLLED(UNROLL)
    for (int i = 0; i < OWN_KEYS; i++) states[i * COLUMNS] = state[i];
}
