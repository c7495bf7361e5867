{# How the lanes of a matvec kernel come together. A group takes 2^vector_bits vectors of rows and TOKENS tokens,
   which if SINGLE are the whole step. Its lanes are [slice of the columns][VECTOR rows], and their sums meet in local memory, always in the same order.
   Groups with the same rows and other tokens are neighbours, so that all but one find the weights in a cache.
   The matrices lie side by side in the result, or if GATED it is activation(first) * second.
   If ROUTED, they are experts, and `step` is a list of tiles (compiler/tiles.py). #}
{% from "results.cl" import emit with context %}
{% set RESULT_TOKEN = "result_token" if ROUTED else "token" %}

{% macro arguments() -%}
    int vector_bits, global const int *step, int count_at, int cols, int x_stride, RESULT, int column,
    {%- for part in TYPES %} WEIGHTS weights{{ loop.index0 }}, int rows{{ loop.index0 }},{% endfor %} global const float *bias, float scale, float cap
    {{- ", int source_word, int source_step, int result_step, int first_slot, int end_slot, int slot_rows" if ROUTED }}
{%- endmacro %}

{# Runs its body for each matrix that the group has rows of. The body finds `slice` of `slices`, `token`, `count` (of tokens) and the
   lane's first `row`, and adds to sum0, sum1... Rows past the end repeat the last ones. #}
{% macro each_matrix() %}
local floats staged[TOKENS * LANES];
{% if GATED %}
local floats gates[{{ TOKENS * GATED_ROWS // VECTOR }}];
{% endif %}
{% if ROUTED %}
global const int *tile = step + group_z * TILE_WORDS;
const int count = tile[TILE_ROWS], slot = tile[TILE_SLOT];
if (count == 0 || slot < first_slot || slot >= end_slot) return;
const int token = tile[source_word] * source_step, result_token = tile[TILE_FIRST] * result_step;
{% elif SINGLE %}
const int token = 0, count = 1;
{% else %}
const int token = group_x * TOKENS, count = min(step[count_at] - token, TOKENS);
{% endif %}
const uint vectors = 1u << vector_bits, slices = LANES >> vector_bits, slice = (uint)lane >> vector_bits;
const int group_rows = VECTOR << vector_bits;
int first_row = {{ "group_x" if ROUTED or SINGLE else "group_y" }} * group_rows, rows = rows0, part = 0;
{% for part in range(1, TYPES | length) if not GATED %}
if (first_row >= rows) first_row -= (rows + group_rows - 1) & -group_rows, column += rows, rows = rows{{ part }}, part = {{ part }};
{% endfor %}
const int row = min(first_row + (lane * VECTOR & (group_rows - 1)), (rows - 1) & -VECTOR){{ " + (slot - first_slot) * slot_rows" if ROUTED }};
{% for type in TYPES %}
{{ "if (part == %d) " % loop.index0 if TYPES | length > 1 and not GATED }}{
    floats {% for t in range(TOKENS) %}sum{{ t }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

    {{ caller(type, "weights%d" % loop.index0) }}
    {% for t in range(TOKENS) %}
    staged[{{ t }} * LANES + lane] = sum{{ t }};
    {% endfor %}
}
{% if GATED and loop.first %}
{% call each_total() %}gates[i] = activate(total, ACTIVATION);{% endcall %}
sync();
{% endif %}
{% endfor %}
{% if GATED %}
{% call each_total() %}
    total *= gates[i];
    gates[i] = first_of(rows - first_row - (i * VECTOR & (group_rows - 1)), total, 0.0f);
{% endcall %}
sync();
for (int i = lane; i < count * {{ GATED_ROWS // 32 }}; i += LANES) {
    const int start = first_row + i % {{ GATED_ROWS // 32 }} * 32;
    if (start >= rows) continue;
    floats values[{{ 32 // VECTOR }}];
    {% for v in range(32 // VECTOR) %}
    values[{{ v }}] = gates[i * {{ 32 // VECTOR }} + {{ v }}];
    {% endfor %}
    {{ emit(FORMS, "values", "%s + i / %d" % (RESULT_TOKEN, GATED_ROWS // 32), "column + start", "rows - start") }}
}
{% else %}
{% call each_total() %}
    const int own = first_row + (i * VECTOR & (group_rows - 1));
    if (own >= rows) continue;
    total *= scale;
    {% if BIAS %}
    total += load_floats(bias + column + own);
    {% endif %}
    {% if SOFTCAP %}
    total = softcap(total, cap);
    {% endif %}
    const int own_token = {{ RESULT_TOKEN }}{{ " + (i >> vector_bits)" if TOKENS > 1 }};
    global float *destination = at_byte(float, out, 4 * (own_token * out_stride + column + own));
    store_some(total, destination, rows - own);
{% endcall %}
{% endif %}
{% endmacro %}

{% macro each_total() %}
sync();
for (int i = lane; i < count << vector_bits; i += LANES) {
    uint from = {{ "i" if TOKENS == 1 else "(i >> vector_bits) * LANES + (i & (vectors - 1))" }};
    floats total = staged[from];
    for (uint end = from + LANES - vectors; from < end; from += vectors) total += staged[from + vectors];
    {{ caller() }}
}
{% endmacro %}
