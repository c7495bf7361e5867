// Puts the keys and values of TOKENS tokens into the cache, for one KV head. Groups are [tokens][KV head].
{% import "attention/cache.cl" as kv with context %}

KERNEL void attention_store(GROUP_IDS global const int *step, {{ kv.NEW_KV }}, {{ kv.ROPE }}, {{ kv.CACHE }}) {
    local float work[{{ kv.WORK_FLOATS }}];
    {% if TOKENS == 1 %}
    const int token = group_y;
    {
    {% else %}
    for (int token = group_y * TOKENS; token < MIN(step[STEP_TOKENS], (group_y + 1) * TOKENS); token++) {
    {% endif %}
        {{ kv.locate("token", "group_x") }}
        {{ kv.store("work", "token", "group_x", "page", "slot", "width") }}
    }
}
