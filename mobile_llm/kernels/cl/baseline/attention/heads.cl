{# A head's values one at a time, for the baseline family. #}
{% import "attention/cache.cl" as kv with context %}

{# Declares `factor`, which norms the head at `source` if there is a weight. #}
{% macro norm_factor(weight) %}
float factor = 1.0f;
{% if weight %}
float squares = 0.0f;
for (int j = 0; j < HEAD_SIZE; j++) squares += source[j] * source[j];
factor = 1.0f / sqrt(squares / HEAD_SIZE + eps);
{% endif %}
{% endmacro %}

{# Declares `value`: value i of the head, normed, and if `turned` rotated by RoPE and, for 4-bit keys, by the
   Walsh-Hadamard matrix. #}
{% macro value(weight, turned) %}
{% set spread = turned and KV_BITS == 4 %}
{% macro normed(j) %}source[{{ j }}] * factor{{ " * %s[%s]" % (weight, j) if weight }}{% endmacro %}
float value = 0.0f;
for (int j = {{ "i / 32 * 32" if spread else "i" }}; j < min({{ "i / 32 * 32 + 32" if spread else "i + 1" }}, HEAD_SIZE); j++) {
    float term = {{ normed("j") }};
    {% if turned and PAIRS %}
    if (j < 2 * PAIRS) {
        const int pair = j / (2 * PAIR_DISTANCE) * PAIR_DISTANCE + j % PAIR_DISTANCE, is_second = j / PAIR_DISTANCE % 2;
        const int other = is_second ? j - PAIR_DISTANCE : j + PAIR_DISTANCE;
        {{ kv.rotation("token", "pair") }}
        term = term * cosine + {{ normed("other") }} * (is_second ? sine : -sine);
    }
    {% endif %}
    value += {{ "(popcount(i & j & 31) % 2 ? -0.176776695f : 0.176776695f) * term" if spread else "term" }};
}
{% endmacro %}

{# Declares the token's `position`, its sequence's `length` after the batch, and its `table`. #}
{% macro describe_token() %}
int sequence = 0;
while (sequence_end(sequence) <= token) sequence++;
const int position = {{ "token - sequence_start(sequence)" if ENCODER else "token_entry(token, TOKEN_POSITION)" }};
const int length = position + sequence_end(sequence) - token, table = {{ kv.table("sequence_start(sequence)") }};
{% endmacro %}
