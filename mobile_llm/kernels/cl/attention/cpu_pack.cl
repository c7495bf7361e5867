// Packs one page of one KV head as int8, on a CPU. Groups are [sequence][KV head][page].

KERNEL void attention_pack(GROUP_IDS global const int *step, CACHE, int behind, global uint *packed) {
    int index = page_to_pack(step, group_z, group_x, behind), table = table_of(step, sequence_start(group_z), table_word);
    if (index < 0) return;
    const uchar *page = cache + page_offset(step, table, index, PAGE, kv_heads, group_y);
    packed += packed_offset(step, table, index, kv_heads, group_y);
    floats column[MAX(DIMS, PAGE)];
    ints sums, largest = 0;
    for (int line = 0; line < PAGE * POSITION_BYTES; line += 64) fetch_line(page + line);

    for (int slot = 0; slot < PAGE; slot += VECTOR) {
        for (int i = 0; i < DIMS; i++) column[i] = load_keys(page, PAGE, slot, i);
        spread_channels(column);
        floats scales = quantize_lanes(packed + PACKED_KEYS, PAGE, slot, column, DIMS, 1, &sums);
        *(floats *)(packed + PACKED_KEY_SCALES + slot) = scales;
        if (!SIGNED_VECTORS) *(ints *)(packed + PACKED_KEY_BIASES + slot) = sums * -128;
        largest = max_ints(largest, as_ints(scales) & 0x7FFFFFFF);
    }
    packed[PACKED_LARGEST_SCALE] = largest_int_of(largest);

    for (int i = 0; i < DIMS; i += VECTOR) {
        for (int slot = 0; slot < PAGE; slot++) column[slot] = load_values(page, PAGE, slot, i);
        *(floats *)(packed + PACKED_VALUE_SCALES + i) = quantize_lanes(packed + PACKED_VALUES, PADDED, i, column, PAGE, 1, &sums);
        if (SIGNED_VECTORS) *(ints *)(packed + PACKED_VALUE_BIASES + i) = sums * 128;
    }
}
