import random
import re

import pyte
import pytest

from mobile_llm.cli.markdown import MarkdownStream

REPLY = """

# Tea for two

Use **fresh, cold water that has not been boiled before**, and *never* let `temp > 95`. 2*3*4 is 24.


- Warm the pot, then add one spoon for each cup.
  - Green leaves need less.
12. Wait about four minutes before you pour it.
> A quotation that runs past the edge of the screen.

```python
def brew(*args, **kwargs):
    return "# 1"
```
| a | b | c |
|---|---|---|
| **好** tea | `x|y` | a cell that must wrap |
Done: 5 * 3, and *one star."""

SCREEN = """\
Tea for two

Use fresh, cold water that has not been
boiled before, and never let temp > 95.
2*3*4 is 24.

• Warm the pot, then add one spoon for
  each cup.
  • Green leaves need less.
12. Wait about four minutes before you
    pour it.
│ A quotation that runs past the edge
│ of the screen.

── python ─────────────────────────────
def brew(*args, **kwargs):
    return "# 1"
───────────────────────────────────────
a           │b           │c
───────────────────────────────────────
好 tea      │x|y         │a cell that
            │            │must wrap
Done: 5 * 3, and *one star."""


@pytest.fixture(autouse=True)
def forty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.delenv("NO_COLOR", raising=False)


def output(text, step):
    written = []
    stream = MarkdownStream(written.append)
    for start in range(0, len(text), step):
        stream.feed(text[start : start + step])
    stream.end_line()
    return "".join(written)


def screen_of(text, step):
    screen = pyte.Screen(40, 60)
    pyte.Stream(screen).feed(output(text, step).replace("\n", "\r\n"))
    return screen


def shown(text, step):
    return "\n".join(row.rstrip() for row in screen_of(text, step).display).rstrip()


@pytest.mark.parametrize("step", [1, 2, 3, 7, 1000])
def test_layout_is_the_same_however_the_reply_is_split(step):
    assert shown(REPLY, step) == SCREEN


def test_styles():
    row = screen_of("a **b *c* d** `e` f", 1).buffer[0]
    found = [(row[x].data, row[x].bold, row[x].italics, row[x].fg) for x in range(0, 11, 2)]
    assert found == [
        ("a", False, False, "default"),
        ("b", True, False, "default"),
        ("c", True, True, "default"),
        ("d", True, False, "default"),
        ("e", False, False, "cyan"),
        ("f", False, False, "default"),
    ]


def test_text_appears_without_waiting_for_its_word_or_span_to_end():
    written = []
    MarkdownStream(written.append).feed("Hello **wor")
    assert "".join(written) == "Hello **wor"


def test_wide_characters_take_two_columns():
    assert shown("好" * 25, 1).split("\n") == ["好" * 19, "好" * 6]


def test_a_word_longer_than_the_screen_is_broken():
    assert shown("see " + "x" * 50, 3).split("\n") == ["see", "x" * 39, "x" * 11]


def test_a_full_row_leaves_no_blank_one():
    assert shown("x" * 39 + "  \nnext", 1).split("\n") == ["x" * 39, "next"]


def test_no_word_is_lost_or_doubled_in_random_markdown():
    chance = random.Random(1)
    marks = ["*", "**", "`", " ", " ", " ", "\n", "- ", "> ", "# ", "```", "\t", "|"]
    for _ in range(150):
        text = "".join(chance.choice([*marks, *["abc", "de", "fghijklm", "好"] * 3]) for _ in range(60))
        order = sorted if re.search(r"^\s*\|", text, re.MULTILINE) else list  # a table's cells wrap side by side
        assert order(filter(str.isalpha, shown(text, chance.randint(1, 6)))) == order(filter(str.isalpha, text)), text


@pytest.mark.parametrize("unit", ["word ", "x", "*a ", "`", "**bold** ", "好", "1", " ", "- ", "a\u0301", "\u0301"])
def test_work_is_bounded_on_one_endless_line(unit):
    written = []
    stream = MarkdownStream(written.append)
    for _ in range(1000):
        stream.feed(unit)
        assert len(stream.pending) < 400
        assert not stream.paragraph or len(stream.paragraph.settled) < 200
    assert len("".join(written)) < 5 * 1000 * len(unit)


def test_escape_sequences_split_over_tokens_do_nothing():
    attack = "a\x1b]0;title\x07b\x1b[2Jc\x9b31md\re\x08"
    assert output(attack, 1) == "a]0;titleb[2Jc31mde\n"
