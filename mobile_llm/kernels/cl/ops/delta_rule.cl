// The gated delta rule. A group takes COLUMNS vectors of one head's values through a sequence's tokens. Its lanes are
// [slice of the keys][column], and hold their part of the state in registers. A page has HEAD_FLOATS for each head:
// the state, [group][key][column]; the journal, [position % RING][deltas, key, decay]; and for each group the index in
// the journal of the first token that the stored state lacks.
// With S' the state after a token, q S' = decay * (q S) + (q . k) * delta, so one pass over S gives both products.
{% set COLUMNS, OWN_KEYS = LANES // SLICES, KEY_SIZE // SLICES %}

{# Its body for each of the lane's keys: written out where the state must stay in registers. #}
{% macro each_key() %}
{% if UNROLL == OWN_KEYS %}
{% for i in range(OWN_KEYS) %}
{{ caller(i) }}
{% endfor %}
{% else %}
#pragma unroll UNROLL
for (int i = 0; i < OWN_KEYS; i++) {
    {{ caller("i") }}
}
{% endif %}
{% endmacro %}

KERNEL void delta_rule(GROUP_IDS global const int *step, global const float *queries, int q_at, int q_stride,
                       global const float *keys, int k_at, int k_stride, global const float *v, int v_at, int v_stride,
                       global const float *alpha, int alpha_at, int alpha_stride,
                       global const float *beta, int beta_at, int beta_stride, global const float *a,
                       global const float *dt_bias, float eps, global float *pages, int page_word, int first_head,
                       int heads, global float *out, int out_stride) {
    local floats key_sums[LANES], query_sums[LANES];
    local float lengths[3 * SLICES];
    int head = first_head + group_x / GROUPS, slice = lane / COLUMNS;
    int value = (group_x % GROUPS * COLUMNS + lane % COLUMNS) * VECTOR, key = head % KEY_HEADS * KEY_SIZE + slice * OWN_KEYS;
    int place = head * VALUE_SIZE + value;
    int first = sequence_start(group_y), end = sequence_end(group_y), position = token_entry(first, TOKEN_POSITION);
    const int committed = end - first <= REVOCABLE ? first + 1 : end;
    pages += (token_entry(first, page_word) * heads + group_x / GROUPS) * HEAD_FLOATS;
    global floats *states = (global floats *)pages + (group_x % GROUPS * KEY_SIZE + slice * OWN_KEYS) * COLUMNS + lane % COLUMNS;
    global float *journal = pages + KEY_SIZE * VALUES, *lacking = journal + RING * ENTRY_FLOATS + group_x % GROUPS;
    floats state[OWN_KEYS];
    {% call(i) each_key() %}
    state[{{ i }}] = position ? states[{{ i }} * COLUMNS] : (floats)0.0f;
    {% endcall %}
    for (uint at = position ? (uint)(int)*lacking % RING : 0; at != (uint)position % RING; at = (at + 1) % RING) {
        global const float *entry = journal + at * ENTRY_FLOATS, *k = entry + VALUES + slice * OWN_KEYS;
        const floats delta = load_floats(entry + value), decay = (floats)entry[VALUES + KEY_SIZE];
        {% call(i) each_key() %}
        state[{{ i }}] = MAD(delta, (floats)k[{{ i }}], state[{{ i }}] * decay);
        {% endcall %}
    }
    // The journal gets what is known already, as a Mali has no registers for these addresses in the loop below.
    sync();
    if (lane == 0) *lacking = (float)((position + committed - first) % RING);
    for (int token = committed; token < end && value == 0; token++) {
        global float *entry = journal + (uint)(position + token - first) % RING * ENTRY_FLOATS + VALUES + slice * OWN_KEYS;
        for (int i = 0; i < OWN_KEYS; i++) entry[i] = keys[k_at + token * k_stride + key + i];
    }
    for (int token = first; token < end; token++) {
        global const float *q = queries + (q_at + token * q_stride + key), *k = keys + (k_at + token * k_stride + key);
        floats by_key[2], by_query[2];  // two chains each, to hide the adder's delay
        by_key[0] = by_key[1] = by_query[0] = by_query[1] = 0.0f;
        {% call(i) each_key() %}
        by_key[{{ i }} % 2] = MAD(state[{{ i }}], (floats)k[{{ i }}], by_key[{{ i }} % 2]);
        by_query[{{ i }} % 2] = MAD(state[{{ i }}], (floats)q[{{ i }}], by_query[{{ i }} % 2]);
        {% endcall %}
        floats key_squares = 0.0f, query_squares = 0.0f, crossed = 0.0f;
        for (int i = 0; i < OWN_KEYS; i += VECTOR) {
            floats some_k = load_floats(k + i), some_q = load_floats(q + i);
            {% if OWN_KEYS % VECTOR %}
            some_k = first_of(OWN_KEYS - i, some_k, 0.0f), some_q = first_of(OWN_KEYS - i, some_q, 0.0f);
            {% endif %}
            key_squares = MAD(some_k, some_k, key_squares);
            query_squares = MAD(some_q, some_q, query_squares);
            crossed = MAD(some_q, some_k, crossed);
        }
        sync();
        key_sums[lane] = by_key[0] + by_key[1], query_sums[lane] = by_query[0] + by_query[1];
        lengths[3 * slice] = sum_of(key_squares);
        lengths[3 * slice + 1] = sum_of(query_squares);
        lengths[3 * slice + 2] = sum_of(crossed);
        sync();
        floats ks = 0.0f, qs = 0.0f;
        float kk = eps, qq = eps, qk = 0.0f;
        local const float *three = lengths;
        for (int from = lane % COLUMNS; from < LANES; from += COLUMNS, three += 3) {
            ks += key_sums[from], qs += query_sums[from];
            kk += three[0], qq += three[1], qk += three[2];
        }
        float k_factor = 1.0f / root(kk), q_factor = 1.0f / root(qq * KEY_SIZE);

        // softplus(x) = max(x, 0) + 2 atanh(z), where z = e / (2 + e) <= 1/3 for e = e^-|x|.
        const floats time_step = alpha[alpha_at + token * alpha_stride + head] + dt_bias[head];
        const floats e = exponential(min_floats(time_step, -time_step)), z = e / (2.0f + e);
        floats series = 0.0f;
        {% for n in range(13, 0, -2) %}
        series = MAD(series, z * z, (floats)(2.0f / {{ n }}));
        {% endfor %}
        const floats decay = exponential(a[head] * MAD(series, z, max_floats(time_step, (floats)0.0f)));
        const floats rate = sigmoid((floats)beta[beta_at + token * beta_stride + head]);
        floats delta = load_floats(v + (v_at + token * v_stride + place));
        delta = (first_of(VALUE_SIZE - value, delta, 0.0f) - ks * decay * k_factor) * rate * k_factor;
        {% call(i) each_key() %}
        state[{{ i }}] = MAD(delta, (floats)k[{{ i }}], state[{{ i }}] * decay);
        {% endcall %}
        const floats result = MAD(delta, (floats)qk, qs * decay) * q_factor;
        if (slice == 0) store_some(result, out + (token * out_stride + place), VALUE_SIZE - value);
        if (token + 1 == committed) {
            {% call(i) each_key() %}
            states[{{ i }} * COLUMNS] = state[{{ i }}];
            {% endcall %}
        }
        if (token >= committed) {
            global float *entry = journal + (uint)(position + token - first) % RING * ENTRY_FLOATS;
            if (slice == 0) store_floats(delta, entry + value);
            if (slice == 0 && value == 0) entry[VALUES + KEY_SIZE] = first_value(decay);
        }
    }
}
