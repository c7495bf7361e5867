{# How one lane of a GPU rounds a column of `count` values to int8, under one scale. `value(i)` is an expression, and the
   caller is given each word of 4 codes and its index. Each `spread` values are first rotated by the Walsh-Hadamard
   matrix, which leaves them sqrt(spread) times as large. This declares the `scale`, and the `total` of the codes. #}
{% import "attention/prefill.cl" as prefill with context %}

{% macro load_run(value, size, spread) %}
{% for i in range(size) %}
float x{{ i }} = {{ value("run + %d" % i) }};
{% endfor %}
{% for apart in (1, 2, 4, 8, 16) if apart < spread %}
{% for i in range(size) if i // apart % 2 == 0 %}
{ const float a = x{{ i }}; x{{ i }} = a + x{{ i + apart }}, x{{ i + apart }} = a - x{{ i + apart }}; }
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro quantize(value, count, spread, signed) %}
{% set size = [spread, 8] | max %}
int peak_bits = 0;  // compared as integers, so that a NaN wins and reaches the scale
for (int run = 0; run < {{ count }}; run += {{ size }}) {
    {{ load_run(value, size, spread) }}
    {% for i in range(size) %}
    peak_bits = max(peak_bits, as_int(x{{ i }}) & 0x7FFFFFFF);
    {% endfor %}
}
const float peak = as_float(peak_bits), scale = peak * (1.0f / 127.0f), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
uint total = 0u - (uint){{ count }} * as_uint({{ prefill.ROUNDER }});
for (int run = 0; run < {{ count }}; run += {{ size }}) {
    {{ load_run(value, size, spread) }}
    {% for i in range(0, size, 4) %}
    {
        const uint4 bits = as_uint4((float4)(x{{ i }}, x{{ i + 1 }}, x{{ i + 2 }}, x{{ i + 3 }}) * inverse + {{ prefill.ROUNDER }});
        total += sum_of(bits);
        {{ caller("((run >> 2) + %d)" % (i // 4), prefill.join_bytes(("bits.x", "bits.y", "bits.z", "bits.w"), 128, signed)) }}
    }
    {% endfor %}
}
{% endmacro %}

{# Rotates a column's values in place, as cache.cl's `hadamard` does. #}
{% macro hadamard(value, count) %}
for (int apart = 1; apart < 32; apart *= 2) {
    for (int pair = 0; 2 * pair < {{ count }}; pair++) {
        const int first = pair + (pair & -apart);
        const float a = {{ value("first") }}, b = {{ value("first + apart") }};
        {{ value("first") }} = (a + b) * 0.70710678f, {{ value("first + apart") }} = (a - b) * 0.70710678f;
    }
}
{% endmacro %}
