{# What the kernels of flash decoding agree on.

   A sequence's positions are cut into chunks of CHUNK, and chunk c belongs to KV split c % splits. So a short sequence
   spreads over as many groups as it has chunks, whatever the context. A group takes one split of one KV head, for
   HEADS query heads of a tile of up to TOKENS tokens of one sequence, and reads each key and value once for them all.
   It leaves in `partial`, for each [token][split][query head], PADDED unnormalised values, then the online softmax's
   maximum and its denominator. Chunks lie at fixed positions, so a token's result does not depend on those beside it.

   Query i of a group is head i % HEADS of token i / HEADS. Those that do not exist repeat the last that does. #}
{% import "attention/cache.cl" as kv with context %}

{% set ARGUMENTS = "global const int *step, %s, %s, %s, %s, int behind, int splits, int heads, global float *partial"
                   % (kv.QUERIES, kv.ROPE, kv.CACHE, kv.NEW_KV) %}
{% set GROUPS = -(-SHARING // HEADS) %}

{# Groups are [split][tile][KV head and its query heads]. This declares the tile's first `token`, its `position` and
   how many follow it (`last`); the positions `from` and `to` that the tile sees; and the split's `first_chunk`. #}
{% macro find_work() %}
const int kv_head = group_x / {{ GROUPS }}, first_head = group_x % {{ GROUPS }} * HEADS;
const int head = (first_kv_head + kv_head) * SHARING + first_head, last_head = MIN(HEADS, SHARING - first_head) - 1;
{% if TOKENS > 1 %}
int token = 0, last = -1;
for (int sequence = 0, tile = group_y; sequence < step[STEP_SEQUENCES] && tile >= 0; sequence++) {
    const int start = sequence_start(sequence), count = sequence_end(sequence) - start;
    token = start + tile * TOKENS, last = MIN(TOKENS, count - tile * TOKENS) - 1;
    tile -= CEIL_DIV(count, TOKENS);
}
if (last < 0) return;
{% else %}
const int token = group_y, last = 0;
{% endif %}
const int position = token_entry(token, TOKEN_POSITION), table = {{ kv.table("token") }};
const int from = MAX(0, position - behind), to = position + last + 1;
const int first_chunk = from / CHUNK + (group_z + splits - from / CHUNK % splits) % splits;
if (first_chunk * CHUNK >= to) return;
{% endmacro %}

{# A single token's key and value are stored by the groups that will read them. Several store the same bytes. #}
{% macro store_own(work) %}
{% if STORES %}
if (position / CHUNK % splits == group_z) {
    global uchar *own_page = {{ kv.page("position / PAGE", "kv_head") }};
    const int own_slot = position % PAGE;
    {{ kv.store(work, "token", "kv_head", "own_page", "own_slot") }}
}
{% endif %}
{% endmacro %}

{% macro result_of(query) -%}
    (partial + (((token + ({{ query }}) / HEADS) * splits + group_z) * heads + head + ({{ query }}) % HEADS) * PARTIAL)
{%- endmacro %}
