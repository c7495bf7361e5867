import tracemalloc

import pytest

from mobile_llm.errors import MobileLLMError
from mobile_llm.text import sandbox


def repeated(start, step):
    return "{% set n = namespace(v=" + start + ") %}{% for i in range(200) %}{% set n.v = " + step + " %}{% endfor %}"


BIG = "{% set big = 'a' * 10000 %}"
RUNAWAYS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% for a in [1] recursive %}{{ loop([1, 1]) }}{% endfor %}",
    "{% set x %}{% for a in range(99999) %}" + "text " * 400 + "{% endfor %}{% endset %}",
    "{{ 'a' * 10 ** 8 }}",
    "{{ 10 ** 8 * [1] }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'a'.ljust(10 ** 8) }}",
    "{{ 'a' | center(100000000) }}",
    "{{ 'a\nb' | indent(100000000) }}",
    "{{ [[1]] | tojson(indent=100000000) }}",
    "{{ '%100000000s' % 'a' }}",
    "{{ '%*s' | format(100000000, 'a') }}",
    "{{ '{:100000000}'.format(1) }}",
    "{{ '{:{}}'.format(1, 100000000) }}",
    "{{ (1).to_bytes(100000000, 'big') }}",
    "{{ [1] | batch(100000000, 1) | list }}",
    "{{ 1 | round(-100000000) }}",
    "{{ lipsum(100000000) }}",
    BIG + "{{ big.replace('', big) }}",
    BIG + "{{ big | replace('a', big) }}",
    BIG + "{{ big | join(big) }}",
    BIG + "{{ big.join(big) }}",
    BIG + "{{ big | map('replace', 'a', big) | list }}",
    BIG + "{{ big | map(attribute='x', default=big) | join }}",
    BIG + "{{ ('{0}' * 10000).format(big) }}",
    "{{ ('你' * 240000) | list }}",
    "{{ cycler(*('你' * 240000)) }}",
    "{{ ('a' * 100000).strip('b' * 100000 + 'a') }}",
    "{{ ([[1]] * 5000) | sum(start=[]) }}",
    repeated("'a'", "n.v + n.v"),
    repeated("'a'", "n.v ~ n.v"),
    repeated("3", "n.v * n.v"),
    repeated("[1]", "[n.v, n.v]"),
    repeated("1", "(n.v, n.v)"),
    repeated("1", "dict(a=n.v, b=n.v)"),
    repeated("'\\\\'", "n.v | tojson"),
    "{% macro f() %}{% set n.w = kwargs %}{% endmacro %}" + repeated("1", "f(a=n.w, b=n.w)"),
    "{{ ''.__class__.__mro__ }}",
    "{{ messages.append(1) }}",
    "{% include 'other' %}",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "x" * 200_001,
]


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source[-60:])
def test_a_runaway_template_is_stopped_before_it_takes_much_memory(monkeypatch, source):
    monkeypatch.setattr(sandbox, "SECONDS", 0.15)
    monkeypatch.setattr(sandbox, "SIZE", 500_000)
    tracemalloc.start()
    try:
        with pytest.raises(MobileLLMError, match="chat template"):
            sandbox.SandboxedTemplate(source).render(messages=[])
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_the_budget_grows_with_the_chat():
    template = sandbox.SandboxedTemplate("{% for m in messages %}{{ '<' + m | trim + '>' }}{% endfor %}")
    assert len(template.render(messages=["a" * 10_000] * 1000)) == 10_002_000


@pytest.mark.parametrize(
    "body", ["{% if not n.done %}STEP{% endif %}", "{% if n.done %}{% elif true %}STEP{% endif %}"]
)
def test_a_search_ends_once_its_flag_is_set(monkeypatch, body):
    monkeypatch.setattr(sandbox, "SIZE", 1000)  # too little for the whole loop
    body = body.replace("STEP", "{{ i }}{% set n.done = i == 2 %}")
    source = "{% set n = namespace(done=false) %}{% for i in range(99999) %}" + body + "{% endfor %}"
    assert sandbox.SandboxedTemplate(source).render(messages=[]) == "012"
