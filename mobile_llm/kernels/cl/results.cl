{# The 32 values of `token` from `column` on, of which `count` exist, go out in `forms`; the kernel's arguments have RESULT.
   `values` is an array of vectors, with zeros past `count`. abi.py has the layout of a q8 block.
   A GPU's kernel that has both forms leaves out one whose stride is 0. #}
{% macro emit(forms, values, token, column, count) %}
{% if not IN_GROUPS %}
emit_block({{ forms }}, {{ values }}, {{ token }}, {{ column }}, {{ count }}, out, out_stride, q8, q8_tokens);
{% else %}
{% set vectors = range(32 // VECTOR) %}
{% set both = forms == AS_Q8 + AS_FLOATS %}
{% if both or forms == AS_Q8 %}
{{ "if (q8_tokens) " if both }}{
    int peak_bits = 0;  // compared as integers, so that a NaN wins and reaches the scale
    {% for i in vectors %}
    {% for c in "xyzw"[:VECTOR] %}peak_bits = max(peak_bits, as_int({{ values }}[{{ i }}].{{ c }}) & 0x7FFFFFFF); {% endfor %}

    {% endfor %}
    const float peak = as_float(peak_bits), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
    global uint *q8_block = q8 + ((({{ column }}) >> 5) * q8_tokens + {{ token }}) * Q8_WORDS;
    uint total = 0, first_half;
    {% for j in range(8) %}
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const uint4 lifted{{ j }} = as_uint4((float4)({{ values }}[{{ 4 * j // VECTOR }}]{% if VECTOR == 2 %}, {{ values }}[{{ 2 * j + 1 }}]{% endif %}) * inverse + 12582912.0f);
    const uint word{{ j }} = pack_bytes(lifted{{ j }});
    total += lifted{{ j }}.x + lifted{{ j }}.y + lifted{{ j }}.z + lifted{{ j }}.w - 4u * 0x4B400000u;
    {% if j == 3 %}
    first_half = total;
    {% endif %}
    {% endfor %}
    ((global uint4 *)q8_block)[0] = (uint4)(word0, word1, word2, word3);
    ((global uint4 *)q8_block)[1] = (uint4)(word4, word5, word6, word7);
    ((global uint4 *)q8_block)[2] = (uint4)(as_uint(peak * (1.0f / 127.0f)), total, first_half, as_uint((float)(int)total));
}
{% endif %}
{% if both or forms == AS_FLOATS %}
{{ "if (out_stride) " if both }}{
    global float *destination = out + ({{ token }}) * out_stride + {{ column }};
    {% if count == 32 %}
    {% for i in vectors %}
    store_floats({{ values }}[{{ i }}], destination + {{ i * VECTOR }});
    {% endfor %}
    {% else %}
    const int existing = {{ count }};
    {% for i in vectors %}
    store_some({{ values }}[{{ i }}], destination + {{ i * VECTOR }}, existing - {{ i * VECTOR }});
    {% endfor %}
    {% endif %}
}
{% endif %}
{% endif %}
{% endmacro %}

{# Zeros the part of a vector, loaded from index `at`, that lies past a row of `size` values. #}
{% macro zero_past(vector, at, size) %}
{% if size % 32 %}
{{ vector }} = first_of({{ size }} - ({{ at }}), {{ vector }}, 0.0f);
{% endif %}
{% endmacro %}
