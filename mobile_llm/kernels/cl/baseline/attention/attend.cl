// Attention of the baseline family, for decode and for prefill. A lane takes one query and one KV split, and goes
// through its positions one at a time. Its row of `partial` is as in attention/decode.cl, followed by the query.
{% import "attention/cache.cl" as kv with context %}
{% import "baseline/attention/heads.cl" as heads with context %}

KERNEL void attention(global const int *step, {{ kv.QUERIES }}, {{ kv.ROPE }}, {{ kv.CACHE }},
                      int behind, int ahead, int splits, int heads, global float *partial) {
    const int own = get_global_id(0), token = get_group_id(1), split = get_group_id(2);
    if (own >= kv_heads * SHARING) return;
    const int head = first_kv_head * SHARING + own;
    {{ heads.describe_token() }}
    const int first = max(0, position - behind);
    const int last = min(position + {{ "ahead" if ENCODER else "min(ahead, token_entry(token, TOKEN_AHEAD))" }}, length - 1);
    global float *mixed = partial + ((token * splits + split) * heads + head) * PARTIAL, *query = mixed + PADDED + 2;

    global const float *source = q + q_at + token * q_stride + head * HEAD_SIZE;
    {{ heads.norm_factor(Q_NORM and "q_norm") }}
    for (int i = 0; i < DIMS; i++) {
        {{ heads.value(Q_NORM and "q_norm", true) }}
        query[i] = value * q_scales[position / period];
        mixed[i] = 0.0f;
    }

    float maximum = NO_SCORE, denominator = 0.0f;
    for (int seen = first + split; seen <= last; seen += splits) {
        const int slot = seen % PAGE, width = {{ kv.page_width("seen / PAGE", "length") }};
        global const uchar *page = {{ kv.page("seen / PAGE", "own / SHARING", "width") }};
        float score = 0.0f;
        for (int i = 0; i < DIMS; i++) score += query[i] * {{ kv.one_key("page", "slot", "i", "width") }};
        {% if SOFTCAP %}
        score = softcap(score, cap);
        {% endif %}
        const float higher = fmax(maximum, score), rescale = exp2(maximum - higher), weight = exp2(score - higher);
        for (int i = 0; i < HEAD_SIZE; i++) mixed[i] = mixed[i] * rescale + weight * {{ kv.one_value("page", "slot", "i", "width") }};
        denominator = denominator * rescale + weight, maximum = higher;
    }
    mixed[PADDED] = maximum, mixed[PADDED + 1] = denominator;
}
