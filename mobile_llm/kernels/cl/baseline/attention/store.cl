// attention/store.cl: a lane stores blocks of 32 values of one token's key and value.
{% import "attention/cache.cl" as kv with context %}
{% import "baseline/attention/heads.cl" as heads with context %}

KERNEL void attention_store(global const int *step, {{ kv.NEW_KV }}, {{ kv.ROPE }}, {{ kv.CACHE }}) {
    const int head = get_group_id(0), token = get_group_id(1);
    {{ heads.describe_token() }}
    const int slot = position % PAGE, width = {{ kv.page_width("position / PAGE", "length") }};
    global uchar *page = {{ kv.page("position / PAGE", "head", "width") }};
    {% for x, weight, code_at, scale_at in (("k", K_NORM and "k_norm", kv.key_at, kv.key_scale_at), ("v", V_NORM and "v_norm", kv.value_at, kv.value_scale_at)) %}
    for (int block = 32 * (int)get_local_id(0); block < PADDED; block += 32 * LANES) {
        global const float *source = {{ x }} + {{ x }}_at + token * {{ x }}_stride + (first_kv_head + head) * HEAD_SIZE;
        {{ heads.norm_factor(weight) }}
        {% if KV_BITS < 16 %}
        float farthest = 0.0f, poison = 0.0f;
        for (int i = block; i < block + 32; i++) {
            {{ heads.value(weight, x == "k") }}
            if (fabs(value) > fabs(farthest)) farthest = value;
            poison += value - value;
        }
        const float d = clamp({{ "fabs(farthest) / 127.0f" if KV_BITS == 8 else "farthest / -8.0f" }}, -65504.0f, 65504.0f);
        const float inverse = fabs(d) > 1e-30f ? 1.0f / d : 0.0f;
        vstore_half_rte(d + poison, 0, (global half *)(page + {{ scale_at("slot", "block") }}));
        {% endif %}
        for (int i = block; i < block + 32; i++) {
            {{ heads.value(weight, x == "k") }}
            global uchar *code = page + {{ code_at("slot", "i", "width") }};
            {% if KV_BITS == 16 %}
            vstore_half_rte(clamp(value, -65504.0f, 65504.0f) + (value - value), 0, (global half *)code);
            {% elif KV_BITS == 8 %}
            *code = (uchar)(int)clamp(rint(value * inverse), -127.0f, 127.0f);
            {% else %}
            const int level = (int)clamp(rint(value * inverse) + 8.0f, 0.0f, 15.0f);
            *code = (uchar)(i / VECTOR % 2 ? *code + 16 * level : level);
            {% endif %}
        }
    }
    {% endfor %}
}
