// Packs one page of one KV head as int8, on a GPU: see prefill.cl. A lane takes a key, then a channel of the values.
{% import "attention/cache.cl" as kv with context %}
{% import "attention/prefill.cl" as prefill with context %}
{% from "attention/gpu_quantize.cl" import quantize with context %}
{% macro of_key(i) %}{{ kv.one_key("page", "slot", i) }}{% endmacro %}
{% macro of_channel(slot) %}{{ kv.one_value("page", slot, "channel") }}{% endmacro %}

KERNEL void attention_pack(global const int *step, {{ kv.CACHE }}, int behind, {{ prefill.PACKED }}, {{ prefill.COUNTS }}) {
    local int scale_bits[PAGE];
    {{ prefill.find_page_to_pack() }}

    for (int slot = lane; slot < PAGE; slot += LANES) {
        {% call(row, word) quantize(of_key, "dims", SPREAD, true) %}
        to[{{ row }} * PAGE + slot] = {{ word }};
        {% endcall %}
        to[{{ prefill.KEY_SCALES }} + slot] = as_uint(scale);
        {% if not SIGNED_DOT %}
        to[{{ prefill.KEY_BIASES }} + slot] = 0u - 128u * total;
        {% endif %}
        scale_bits[slot] = as_int(scale) & 0x7FFFFFFF;
    }

    for (int channel = lane; channel < DIMS; channel += LANES) {
        {% call(row, word) quantize(of_channel, "page_size", 1, true) %}
        to[{{ prefill.VALUES }} + {{ row }} * PADDED + channel] = {{ word }};
        {% endcall %}
        to[{{ prefill.VALUE_SCALES }} + channel] = as_uint(scale);
        {% if SIGNED_DOT %}
        to[{{ prefill.VALUE_BIASES }} + channel] = 128u * total;
        {% endif %}
    }

    sync();
    if (lane == 0) {
        int largest = 0;
        for (int slot = 0; slot < PAGE; slot++) largest = max(largest, scale_bits[slot]);
        to[{{ prefill.SCALE_LIMIT }}] = {{ prefill.scale_limit("largest") }};
    }
}
