// Puts the keys and values of TOKENS tokens into the cache, for one KV head.

KERNEL void attention_store(GROUP_IDS global const int *step, NEW_KV, ROPE, float eps, CACHE) {
    local floats work[2 * PADDED / VECTOR];
    for (int token = group_y * TOKENS; token < MIN(step[STEP_TOKENS], (group_y + 1) * TOKENS); token++)
        store_kv(work, step, group_x, token, PASS_NEW_KV, PASS_ROPE, eps, PASS_CACHE);
}
