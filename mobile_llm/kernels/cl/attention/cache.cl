{# A layer's keys and values, and how new ones get there.

   The cache is [page][KV head], and a sequence's page table says which page holds each PAGE of its positions. A page is
       key codes [code][position], value codes [position][code], key scales [block][position], value scales [position][block]
   A code is a half (KV_BITS 16), or a byte under a half scale for each 32 values, as in Q8_0 and Q4_0. A byte of
   nibbles holds a value and the one VECTOR after it. Heads are padded with zeros to PADDED values.

   An ENCODER has no page tables, and keeps halves for one batch only. Each sequence's pages begin at its first token,
   and the last is only as wide as it needs to be. #}
{% set CODE_SIZE = 2 if KV_BITS == 16 else 1 %}
{% set CODE_BYTES = PADDED * KV_BITS // 8 %}
{% set SCALE_BYTES = 0 if KV_BITS == 16 else PADDED // 16 %}
{% set POSITION_BYTES = 2 * (CODE_BYTES + SCALE_BYTES) %}
{% set KEY_SCALES = 2 * PAGE * CODE_BYTES %}
{% set VALUE_SCALES = KEY_SCALES + PAGE * SCALE_BYTES %}

{# Groups of a kernel's arguments. Every softmax is in base 2: q_scales and `cap` have log2(e) in them. #}
{% set QUERIES = "global const float *q, int q_at, int q_stride, global const float *q_norm, global const float *q_scales, int period, float cap" %}
{% set NEW_KV = "global const float *k, int k_at, int k_stride, global const float *v, int v_at, int v_stride, global const float *k_norm, global const float *v_norm" %}
{% set ROPE = "global const float *rope, int rope_at, int rope_stride, float eps" %}
{% set CACHE = "global uchar *cache, int table_word, int kv_heads, int first_kv_head" %}

{# Declares `sequence`: the last whose first token / `tokens` + `spare` * its own index is at most `index`. #}
{% macro find_sequence(index, tokens=1, spare=0) %}
int sequence = 0;
for (int beyond = step[STEP_SEQUENCES]; beyond - sequence > 1;) {
    const int middle = (sequence + beyond) >> 1;
    if (sequence_start(middle) / {{ tokens }} + {{ spare }} * middle <= {{ index }}) sequence = middle;
    else beyond = middle;
}
{% endmacro %}

{# What leads from a sequence's first token in the batch to its pages: its page table, or for an encoder that token. #}
{% macro table(token) %}{{ token if ENCODER else "token_entry(%s, table_word)" % token }}{% endmacro %}

{# Where page `index` of the sequence with this `table` begins, counted in positions. #}
{% macro page_start(index) -%}
    {{ ("(uint)(table + (%s) * PAGE)" if ENCODER else "((uint)((global const ushort *)step)[table + (%s)] * PAGE)") % index }}
{%- endmacro %}

{% macro page_width(index, length) %}{{ "MIN(PAGE, %s - (%s) * PAGE)" % (length, index) if ENCODER else PAGE }}{% endmacro %}

{% macro page(index, head, width=PAGE) -%}
    (cache + ({{ page_start(index) }} * kv_heads + ({{ head }}) * {{ width }}) * {{ POSITION_BYTES }})
{%- endmacro %}

{# The place of value i among a head's codes. #}
{% macro code(i) %}{{ "((uint)({0}) / (2 * VECTOR) * VECTOR + (uint)({0}) % VECTOR)".format(i) if KV_BITS == 4 else "(%s)" % i }}{% endmacro %}

{# Offsets in a page, in bytes. #}
{% macro key_at(slot, i, width=PAGE) %}(uint)({{ code(i) }} * {{ width }} + {{ slot }}) * {{ CODE_SIZE }}{% endmacro %}
{% macro value_at(slot, i, width=PAGE) %}(uint)(({{ width }} + {{ slot }}) * {{ CODE_BYTES }} + {{ code(i) }} * {{ CODE_SIZE }}){% endmacro %}
{% macro key_scale_at(slot, i) %}({{ KEY_SCALES }} + ((uint)({{ i }}) / 32 * PAGE + {{ slot }}) * 2){% endmacro %}
{% macro value_scale_at(slot, i) %}({{ VALUE_SCALES }} + ({{ slot }}) * {{ SCALE_BYTES }} + (uint)({{ i }}) / 32 * 2){% endmacro %}

{# Declares a vector of halves, widened. Where `half` is a type, a cast widens them, and on Mali that is free. #}
{% macro widen(name, at, aligned=true) %}
{% if HAS_HALF | default(false) %}
const half4 {{ name }}_halves = {{ ("*(global const half4 *)(%s)" if aligned else "vload4(0, (global const half *)(%s))") % at }};
const floats {{ name }} = to_floats({{ name }}_halves);
{% else %}
const floats {{ name }} = {{ ("load_halves(%s)" if aligned or not IN_GROUPS else "vload_half4(0, (global const half *)(%s))") % at }};
{% endif %}
{% endmacro %}

{# Declares a vector of quantised codes times `scale`. They are those of value i, or from value i on. #}
{% macro dequantize(name, at, i, scale) %}
{% set shift = " >> ((uint)(%s) / VECTOR %% 2 * 4)" % i if KV_BITS == 4 else "" %}
{% if IN_GROUPS %}
const uint {{ name }}_codes = *(global const uint *)({{ at }}){{ shift }};
const floats {{ name }} = {{ scale }} * ((floats)(
    {% for byte in range(4) %}
    {{ "(float)((int)(%s_codes << %d) >> 24)" % (name, 24 - 8 * byte) if KV_BITS == 8 else "(float)(%s_codes >> %d & 15u)" % (name, 8 * byte) }}{{ "," if not loop.last }}
    {% endfor %}
){{ " - 8.0f" if KV_BITS == 4 }});
{% else %}
const ints {{ name }}_codes = to_ints(*(const codes *)({{ at }})){{ shift.replace("uint", "int") }};
const floats {{ name }} = {{ scale }} * to_floats({{ "(%s_codes & 15) - 8" % name if KV_BITS == 4 else name ~ "_codes" }});
{% endif %}
{% endmacro %}

{# Declares value i of the keys from `slot` on. An encoder's rows may begin anywhere. #}
{% macro load_keys(name, page, slot, i, width=PAGE) %}
{% set at = "%s + %s" % (page, key_at(slot, i, width)) %}
{% if KV_BITS < 16 %}
{{ widen(name ~ "_scales", "%s + %s" % (page, key_scale_at(slot, i))) }}
{{ dequantize(name, at, i, name ~ "_scales") }}
{% else %}
{{ widen(name, at, aligned=not ENCODER) }}
{% endif %}
{% endmacro %}

{# Declares the values of `slot` from value i on. #}
{% macro load_values(name, page, slot, i, width=PAGE) %}
{% set at = "%s + %s" % (page, value_at(slot, i, width)) %}
{% if KV_BITS < 16 %}
{{ dequantize(name, at, i, "load_half(%s + %s)" % (page, value_scale_at(slot, i))) }}
{% else %}
{{ widen(name, at) }}
{% endif %}
{% endmacro %}

{# Value i of one key, or of one position's values, on a GPU. #}
{% macro one_of(page, code_at, scale_at, i) -%}
    {% if KV_BITS == 16 -%}
        vload_half(0, (global const half *)({{ page }} + {{ code_at }}))
    {%- else -%}
        (vload_half(0, (global const half *)({{ page }} + {{ scale_at }})) * (float)(
        {{- "((int)%s[%s] ^ 128) - 128" % (page, code_at) if KV_BITS == 8 else "((int)%s[%s] >> (%s) / VECTOR %% 2 * 4 & 15) - 8" % (page, code_at, i) }}))
    {%- endif %}
{%- endmacro %}
{% macro one_key(page, slot, i, width=PAGE) %}{{ one_of(page, key_at(slot, i, width), key_scale_at(slot, i), i) }}{% endmacro %}
{% macro one_value(page, slot, i, width=PAGE) %}{{ one_of(page, value_at(slot, i, width), value_scale_at(slot, i), i) }}{% endmacro %}

{# Declares the cosine and the sine of a token's pair. With GIVEN_ROTATION, `rope` has them for each token. Otherwise it
   is Rope.table: a row of each pair's axis, then rows of [cosines, sines], ROPE_STEP for position % ROPE_STEP and one
   for each position / ROPE_STEP. The angle is the sum of those two. #}
{% macro rotation(token, pair) %}
{% if GIVEN_ROTATION %}
const float cosine = rope[rope_at + ({{ token }}) * rope_stride + {{ pair }}], sine = rope[rope_at + ({{ token }}) * rope_stride + PAIRS + {{ pair }}];
{% else %}
const uint turned_by = token_entry({{ token }}, TOKEN_POSITION) - token_entry({{ token }}, TOKEN_ROPE_LAG{{ " + (int)rope[%s]" % pair if ROPE_AXES }});
global const float *fine = rope + (1 + turned_by % ROPE_STEP) * 2 * PAIRS + {{ pair }};
global const float *coarse = rope + (1 + ROPE_STEP + turned_by / ROPE_STEP) * 2 * PAIRS + {{ pair }};
const float cosine = fine[0] * coarse[0] - fine[PAIRS] * coarse[PAIRS], sine = fine[PAIRS] * coarse[0] + fine[0] * coarse[PAIRS];
{% endif %}
{% endmacro %}

{# to[i * apart] = rope(norm(source) * weight * scale)[i], padded to `size`, by `lanes` lanes of which this is `own`.
   Without a weight there is no norm, and without a token no rotation. #}
{% macro prepare_head(to, source, weight, token, scale="1.0f", own="lane", lanes=LANES, apart=1, size=PADDED) %}
{% set pairs = PAIRS if token else 0 %}
{% macro normed(i) %}source[{{ i }}]{{ " * %s[%s]" % (weight, i) if weight }} * factor{% endmacro %}
{
    global const float *source = {{ source }};
    float factor = {{ scale }};
    {% if weight %}
    floats squares = 0.0f;
    // Mesa would unroll an index, and spill.
    for (global const float *at = source; at < source + HEAD_SIZE; at += VECTOR) {
        floats some = load_floats(at);
        {% if HEAD_SIZE % VECTOR %}
        const int left = source + HEAD_SIZE - at;
        some = first_of(left, some, 0.0f);
        {% endif %}
        squares = MAD(some, some, squares);
    }
    factor /= root(sum_of(squares) / HEAD_SIZE + eps);
    {% endif %}
    {% if pairs %}
    {% if not IN_GROUPS %}
    #pragma clang loop vectorize(assume_safety)
    {% endif %}
    for (int pair = {{ own }}; pair < PAIRS; pair += {{ lanes }}) {
        const int first = pair{{ " + pair / PAIR_DISTANCE * PAIR_DISTANCE" if PAIR_DISTANCE < pairs }}, second = first + PAIR_DISTANCE;
        {{ rotation(token, "pair") }}
        const float a = {{ normed("first") }}, b = {{ normed("second") }};
        ({{ to }})[first * {{ apart }}] = a * cosine - b * sine;
        ({{ to }})[second * {{ apart }}] = a * sine + b * cosine;
    }
    {% endif %}
    {% if 2 * pairs < HEAD_SIZE %}
    for (int at = {{ 2 * pairs }} + {{ own }}; at < HEAD_SIZE; at += {{ lanes }}) ({{ to }})[at * {{ apart }}] = {{ normed("at") }};
    {% endif %}
    {% if HEAD_SIZE < size %}
    for (int at = HEAD_SIZE + {{ own }}; at < {{ size }}; at += {{ lanes }}) ({{ to }})[at * {{ apart }}] = 0.0f;
    {% endif %}
}
{% endmacro %}

{% macro prepare_query(to, token, head) %}
{{ prepare_head(to, "q + q_at + (%s) * q_stride + (%s) * HEAD_SIZE" % (token, head), Q_NORM and "q_norm", token,
                "q_scales[token_entry(%s, TOKEN_POSITION) / period]" % token, **kwargs) }}
{% endmacro %}

{# A few channels of a key are far larger than the rest, and would leave them nothing of 4 bits. So each 32 values of
   keys and queries are rotated by the Walsh-Hadamard matrix, which spreads those out and keeps every score. #}
{% macro hadamard(values, count) %}
{% if KV_BITS == 4 %}
for (int apart = 1; apart < 32; apart *= 2) {
    sync();
    for (int pair = lane; pair < {{ count }} / 2; pair += LANES) {
        const int first = pair + (pair & -apart);
        const float a = ({{ values }})[first], b = ({{ values }})[first + apart];
        ({{ values }})[first] = (a + b) * 0.70710678f, ({{ values }})[first + apart] = (a - b) * 0.70710678f;
    }
}
{% endif %}
{% endmacro %}

{% set WORK_FLOATS = 2 * PADDED + PADDED // 16 %}

{# A token's key and value go into `slot` of `page`, by all the lanes. `work` is WORK_FLOATS of local memory.
   Subtracting a value from itself keeps a NaN or an infinity in sight. #}
{% macro store(work, token, head, page, slot, width=PAGE) %}
{% set source = "{0} + {0}_at + (%s) * {0}_stride + (first_kv_head + %s) * HEAD_SIZE" % (token, head) %}
{{ prepare_head(work, source.format("k"), K_NORM and "k_norm", token) }}
{{ prepare_head(work ~ " + PADDED", source.format("v"), V_NORM and "v_norm", none) }}
{{ hadamard(work, PADDED) }}
sync();
{% if KV_BITS == 16 and IN_GROUPS %}
for (int i = lane; i < PADDED; i += LANES) {
    const float key = {{ work }}[i], value = {{ work }}[PADDED + i];
    vstore_half_rte(clamp(key, -65504.0f, 65504.0f) + (key - key), 0, (global half *)({{ page }} + {{ key_at(slot, "i", width) }}));
    vstore_half_rte(clamp(value, -65504.0f, 65504.0f) + (value - value), 0, (global half *)({{ page }} + {{ value_at(slot, "i", width) }}));
}
{% elif KV_BITS == 16 %}
ushort halves[2 * PADDED];
for (int i = 0; i < 2 * PADDED; i += VECTOR) {
    const floats some = load_floats({{ work }} + i);
    store_halves(max_floats(min_floats(some, (floats)65504.0f), (floats)-65504.0f) + (some - some), halves + i);
}
for (int i = 0; i < PADDED; i++) *(ushort *)({{ page }} + {{ key_at(slot, "i", width) }}) = halves[i];
for (int i = 0; i < PADDED; i += VECTOR) *(shorts *)({{ page }} + {{ value_at(slot, "i", width) }}) = *(shorts *)(halves + PADDED + i);
{% else %}
for (int i = lane * 32; i < 2 * PADDED; i += LANES * 32) {
    floats high = 0.0f, low = 0.0f, poison = 0.0f;
    for (int j = 0; j < 32; j += VECTOR) {
        const floats some = load_floats({{ work }} + i + j);
        high = max_floats(high, some), low = max_floats(low, -some), poison += some - some;
    }
    const float above = largest_of(high), below = largest_of(low);
    float d = {{ "MAX(above, below) / 127.0f" if KV_BITS == 8 else "(above >= below ? above : -below) / -8.0f" }};
    d = d > 65504.0f ? 65504.0f : MAX(d, -65504.0f);
    {{ work }}[2 * PADDED + i / 32] = d > 1e-30f || d < -1e-30f ? 1.0f / d : 0.0f;
    global uchar *scale = {{ page }} + (i < PADDED ? {{ key_scale_at(slot, "i") }} : {{ value_scale_at(slot, "i - PADDED") }});
    d += sum_of(poison);
    {{ "vstore_half_rte(d, 0, (global half *)scale)" if IN_GROUPS else "*(ushort *)scale = to_halves((floats)d).s0" }};
}
sync();
for (int code = lane; code < {{ CODE_BYTES }}; code += LANES) {
    {% set i = "code" if KV_BITS == 8 else "code / VECTOR * 2 * VECTOR + code % VECTOR" %}
    {% for name, start in (("key", 0), ("value", PADDED)) %}
    int {{ name }}_byte = 0;
    {% for nibble in range(8 // KV_BITS) %}
    {
        const int i = {{ start + nibble * VECTOR }} + {{ i }};
        const int level = as_int({{ work }}[i] * {{ work }}[2 * PADDED + i / 32] + 12582912.0f) - 0x4B400000;
        {{ name }}_byte |= {{ "(level > 127 ? 127 : MAX(level, -127))" if KV_BITS == 8 else "(level > 7 ? 15 : MAX(level + 8, 0)) << %d" % (4 * nibble) }};
    }
    {% endfor %}
    {% endfor %}
    {{ page }}[code * PAGE + {{ slot }}] = (uchar)key_byte;
    {{ page }}[(PAGE + {{ slot }}) * {{ CODE_BYTES }} + code] = (uchar)value_byte;
}
{% endif %}
{% endmacro %}

{# Declares where a token's key and value go: `page`, `slot` and the page's `width`. #}
{% macro locate(token, head) %}
{% if ENCODER %}
{{ find_sequence(token) }}
const int table = sequence_start(sequence), position = {{ token }} - table, length = sequence_end(sequence) - table;
{% else %}
const int table = {{ table(token) }}, position = token_entry({{ token }}, TOKEN_POSITION);
{% endif %}
const int slot = position % PAGE, width = {{ page_width("position / PAGE", "length") }};
global uchar *page = {{ page("position / PAGE", head, "width") }};
{% endmacro %}
