{# 2^x for a variable x <= 0. It is exactly 1 at 0, and 0 below -80, which keeps subnormals away. A NaN is kept.
   GPUs compute native_exp2 in hardware, and the self-check sees that it is close enough. #}
{% macro power_of_two(x) %}select(native_exp2({{ x }}), 0.0f, {{ x }} < -80.0f){% endmacro %}

{# The same for each value of a vector, in place. #}
{% macro raise(vector) %}
{% for c in "xyzw" %}
{{ vector }}.{{ c }} = {{ power_of_two(vector ~ "." ~ c) }};
{% endfor %}
{% endmacro %}

{# cap * tanh(x / cap), in few registers. Subtracting x from itself keeps a NaN or an infinity in sight. #}
{% macro capped(x) -%}
    (({{ x }} - {{ x }}) + cap - 2.0f * cap * native_recip(1.0f + native_exp2(clamp({{ x }} * (2.88539008f * native_recip(cap)), -60.0f, 60.0f))))
{%- endmacro %}
