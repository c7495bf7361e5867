{# 2^x for a variable x <= 0. It is exactly 1 at 0, and 0 below -80, which keeps subnormals away. A NaN is kept. #}
{% macro power_of_two(x) %}({{ x }} < -80.0f ? 0.0f : exp2({{ x }})){% endmacro %}

{# The same for each value of a vector, in place. #}
{% macro raise(vector) %}
{% for c in "xyzw" %}
{{ vector }}.{{ c }} = {{ power_of_two(vector ~ "." ~ c) }};
{% endfor %}
{% endmacro %}
