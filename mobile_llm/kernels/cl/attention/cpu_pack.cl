// Packs one page of one KV head as int8, on a CPU: see prefill.cl.
{% import "attention/cache.cl" as kv with context %}
{% import "attention/prefill.cl" as prefill with context %}
{% include "attention/cpu_products.cl" %}

KERNEL void attention_pack(GROUP_IDS global const int *step, {{ kv.CACHE }}, int behind, {{ prefill.PACKED }}) {
    {{ prefill.find_page_to_pack() }}
    floats column[MAX(DIMS, PAGE)];
    ints sums, largest = 0;
    for (int line = 0; line < {{ PAGE * kv.POSITION_BYTES }}; line += 64) fetch_line(page + line);

    for (int slot = 0; slot < PAGE; slot += VECTOR) {
        for (int i = 0; i < DIMS; i++) {
            {{ kv.load_keys("keys", "page", "slot", "i") }}
            column[i] = keys;
        }
        spread_channels(column);
        const floats scales = quantize_lanes(to, PAGE, slot, column, DIMS, 1, &sums);
        *(floats *)(to + {{ prefill.KEY_SCALES }} + slot) = scales;
        if (!SIGNED_VECTORS) *(ints *)(to + {{ prefill.KEY_BIASES }} + slot) = sums * -128;
        largest = max_ints(largest, as_ints(scales) & 0x7FFFFFFF);
    }
    const int largest_scale = largest_int_of(largest);
    to[{{ prefill.SCALE_LIMIT }}] = {{ prefill.scale_limit("largest_scale") }};

    for (int i = 0; i < DIMS; i += VECTOR) {
        for (int slot = 0; slot < PAGE; slot++) {
            {{ kv.load_values("values", "page", "slot", "i") }}
            column[slot] = values;
        }
        *(floats *)(to + {{ prefill.VALUE_SCALES }} + i) = quantize_lanes(to + {{ prefill.VALUES }}, PADDED, i, column, PAGE, 1, &sums);
        if (SIGNED_VECTORS) *(ints *)(to + {{ prefill.VALUE_BIASES }} + i) = sums * 128;
    }
}
