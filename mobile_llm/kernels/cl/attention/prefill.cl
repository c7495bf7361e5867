{# What the CPU's and the GPUs' kernels for attention in prefill agree on.

   A tile is up to TOKENS queries of one head and one sequence, which begin at a multiple of TOKENS positions unless
   the batch brings only later ones. It goes through the pages that it sees, with an online softmax. Vectors run along
   the queries, so keys and values are scalars to them and no sum crosses a vector: a query's result does not depend
   on those beside it.

   With INT8, most pages are first packed as int8, and their products are integer dot products. Keys and queries are
   rotated by a Walsh-Hadamard matrix of SPREAD rows, which evens out their channels, and have a scale each. Values
   have a scale for each channel, and softmax weights one for each query and page. Floats remain for
     - a query's own page in causal attention, a page that is not full, and the edges of a window;
     - the first page of causal attention, whose attention sink would leave the other weights no bits;
     - any query and page whose scores would be off by more than SCORE_ERROR. #}
{% import "attention/cache.cl" as kv with context %}

{# A launch takes `packed_heads` of the cache's KV heads, from `first_packed` on. #}
{% set PACKED = "global uint *packed, int packed_heads, int first_packed" %}
{% set ARGUMENTS = "global const int *step, %s, %s, %s, int behind, int ahead, %s" % (kv.QUERIES, kv.ROPE, kv.CACHE, PACKED) %}
{# On a GPU, DIMS and PAGE are arguments too, so that no compiler unrolls the loops over them past a lane's registers. #}
{% set COUNTS = "int dims, int page_size" %}

{# Rounding moves a code by 0.29 (rms), and rotated codes are about 50 in size, so a score's error is about
   0.29 * 50 * sqrt(2 * DIMS) times the two scales. It is in the softmax's units, powers of 2. #}
{% set SCORE_ERROR = 0.3 %}
{% set LARGEST_SCALES = "%.3ef" % (SCORE_ERROR / (0.29 * 50 * (2 * DIMS) ** 0.5)) %}
{# A page's highest weight becomes 2 to this power, which a byte just holds. #}
{% set TOP_WEIGHT = "7.98f" %}
{# 1.5 * 2^23: adding it leaves the nearest integer in a float's low bits. #}
{% set ROUNDER = "12582912.0f" %}

{# A packed page of one KV head, in words. Keys are [DIMS / 4][PAGE], and a word has 4 values of one key. Values are
   [PAGE / 4][PADDED], and a word has one value of 4 positions. A dot product takes its other operand either signed or
   unsigned. Queries or weights, whichever does not suit it, are offset by 128, and the biases take that back. #}
{% set VALUES = PADDED * PAGE // 4 %}
{% set KEY_SCALES = 2 * VALUES %}
{% set KEY_BIASES = KEY_SCALES + PAGE %}
{% set VALUE_SCALES = KEY_BIASES + PAGE %}
{% set VALUE_BIASES = VALUE_SCALES + PADDED %}
{% set SCALE_LIMIT = VALUE_BIASES + PADDED %}

{# A query takes a page as int8 if the bits of its scale are below this, as integers. It is 0 unless the bits of the keys'
   `largest` scale are a finite number's. #}
{% macro scale_limit(largest) -%}
    ({{ largest }} < 0x7F800000 ? as_int({{ LARGEST_SCALES }} / as_float(MAX({{ largest }}, as_int(1e-30f)))) : 0)
{%- endmacro %}

{% macro packed_at(index, head) %}(({{ kv.page_start(index) }} / PAGE * packed_heads + {{ head }} - first_packed) * PACKED_WORDS){% endmacro %}

{# Declares, for `sequence`: its `table`, the position of its first token in the batch, its `length` after the batch, and
   the index that its position 0 would have there. #}
{% macro describe_sequence() %}
const int table = {{ kv.table("sequence_start(sequence)") }};
const int oldest_new = {{ 0 if ENCODER else "token_entry(sequence_start(sequence), TOKEN_POSITION)" }};
const int origin = sequence_start(sequence) - oldest_new, length = sequence_end(sequence) - origin;
{% endmacro %}

{# Groups are [query head][tile]. A sequence may leave its last tile ragged, and a decoder's its first too, so it has
   that many to spare. This declares the position `from` which the tile has `count` queries. #}
{% macro find_tile() %}
{% set spare = 1 if ENCODER else 2 %}
{{ kv.find_sequence("group_x", TOKENS, spare) }}
{{ describe_sequence() }}
const int aligned = (oldest_new / TOKENS + group_x - sequence_start(sequence) / TOKENS - {{ spare }} * sequence) * TOKENS;
const int from = MAX(aligned, oldest_new), count = MIN(aligned + TOKENS, length) - from;
if (count <= 0) return;
const int kv_head = first_packed + group_y / SHARING, head = (first_kv_head + first_packed) * SHARING + group_y;
{% endmacro %}

{# The last position that a query sees. A decoder's look ahead only within a picture. #}
{% macro last_seen(position) -%}
    MIN({{ position }} + {{ "ahead" if ENCODER else "MIN(ahead, token_entry(origin + %s, TOKEN_AHEAD))" % position }}, length - 1)
{%- endmacro %}

{# Whether the tile reads page `index` as int8. Any query of the tile's page then sees all of it. #}
{% macro is_packed() -%}
    (from / PAGE - index < (behind + 1) / PAGE && {{
        "index - from / PAGE < (ahead + 1) / PAGE && index < length / PAGE && (index > 0 || ahead > 0)"
        if ENCODER else "index > 0 && index < from / PAGE" }})
{%- endmacro %}

{# The groups that pack are [sequence][KV head][page]. This declares the `page`, and `to` where it goes. #}
{% macro find_page_to_pack() %}
const int sequence = group_z;
{{ describe_sequence() }}
const int index = group_x{{ " + MAX(1, (oldest_new - behind) / PAGE)" if not ENCODER }};
if (index >= (length{{ " - 1" if not ENCODER }}) / PAGE) return;
global const uchar *page = {{ kv.page("index", "first_packed + group_y") }};
global uint *to = packed + {{ packed_at("index", "first_packed + group_y") }};
{% endmacro %}

{# From the bits of x + ROUNDER for four x, a word of the bytes x + offset; or, if `signed`, of x + offset - 128. #}
{% macro join_bytes(four, offset, signed) -%}
    (({{ four[0] }} + ({{ four[1] }} << 8) + ({{ four[2] }} << 16) + ({{ four[3] }} << 24) + {{ "%#xu" % ((offset * 0x01010101 - 0x8B400000) % 2 ** 32) }}){{ " ^ 0x80808080u" if signed }})
{%- endmacro %}
