"""From files and folders to passages."""

import random
import subprocess

import pytest
from support.documents import docx, epub, paragraph, pdf, write, zipped
from support.programs import need

from mobile_llm.apps.documents import folders, formats
from mobile_llm.apps.documents.passages import PASSAGE_BYTES, passages, sentences

PAGE = "<title>T</title><style>p{}</style>\n<p>a &amp;\n <b>b</b>c<script>x='<p>'</script>\n"
PAGE += "<tr><td>1<td>2</tr><pre> i\n  j</pre>"
TABLE = f"<w:tbl><w:tr><w:tc>{paragraph('1')}</w:tc><w:tc>{paragraph('2')}</w:tc></w:tr></w:tbl>"
LOCK = {"META-INF/encryption.xml": '<encryption><CipherReference URI="OPS/text/part%200.xhtml"/></encryption>'}


def read(folder, name, content):
    warnings = []
    found = formats.blocks(write(folder, {name: content}) / name, warnings.append)
    return [(block.place, block.text.rstrip()) for block in found], warnings


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.md", "\ufeff# é\r\n\r\nb\x0cc", [(1, "# é"), (2, ""), (3, "b\x0cc")]),
        ("a.HTML", PAGE, [(1, "T"), (2, "a & bc"), (4, "1 | 2"), (4, " i\n  j")]),
        ("deep.html", "<div>" * 20_000 + "x", [(1, "x")]),
        ("a.PDF", pdf("one", "", "three"), [(1, "one"), (3, "three")]),
        ("a.docx", docx(paragraph("a &lt;b&gt;") + TABLE), [(1, "a <b>"), (2, "1 | 2")]),
        ("a.epub", epub("<p>one</p>", "<h1>two</h1>é"), [(1, "one"), (2, "two"), (2, "é")]),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_each_format_gives_its_text_and_places(tmp_path, name, content, expected):
    assert read(tmp_path, name, content) == (expected, [])


def test_the_scanned_pages_of_a_pdf_are_named(tmp_path):
    found, (warning,) = read(tmp_path, "a.pdf", pdf("one", None))
    assert found == [(1, "one")] and warning.endswith("not read: 2.")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf(None, None), "scanned"),
        ("a.pdf", b"junk", "cannot be read as a PDF"),
        ("a.docx", zipped({"a": "b"}), "cannot be read as a Word document"),
        ("a.docx", docx(" " * 21_000_000), "more than 20 MB"),
        ("a.docx", docx("<w:sdt><w:sdtContent>" * 3000 + "</w:sdtContent></w:sdt>" * 3000), "nested too deeply"),
        ("a.epub", epub("x")[:-30], "cannot be read as an EPUB"),
        ("a.epub", epub("x", **LOCK), "DRM"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(formats.UnreadableError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


def test_passages_are_the_whole_text_and_know_their_lines():
    rng = random.Random(0)
    for _ in range(40):
        atoms = rng.sample(["word ", "end. ", "\n", "\n\n", "语言。", "x" * 700, "🙂", "    "], 4)
        text = "".join(rng.choices(atoms, k=rng.randrange(600)))
        found, at = list(passages(formats.Block(*line) for line in enumerate(text.splitlines(True), 1))), 0
        assert "".join(each.text for each in found) == text
        for first, last, own in found:
            assert len(own.encode()) <= PASSAGE_BYTES
            if own.strip():
                assert first == 1 + text.count("\n", 0, at + len(own) - len(own.lstrip()))
                assert last == 1 + text.count("\n", 0, at + len(own.rstrip()))
            at += len(own)


def test_a_folder_has_the_files_that_git_would_add(tmp_path):
    need("git")
    names = ["a.log", "keep.log", "b.md", "build/c", "src/build", "src/d.tmp", "src/e.log", "src/top", "top", "src/f"]
    ignores = {".gitignore": "\ufeff*.log\r\n!keep.log\r\nbuild/\r\n/top\r\n!\r\n", "src/.gitignore": "*.tmp\n!e.log"}
    write(tmp_path, dict.fromkeys([*names, ".env", ".secret/g"], "x") | ignores)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path, {".git/info/exclude": "f"})
    for root in (tmp_path, tmp_path / "src"):
        listed = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=root, text=True)
        expected = [root / name for name in listed.split() if "/." not in f"/{name}"]
        assert folders.files_in(root, pytest.fail) == expected
    assert folders.files_in(tmp_path / "build", pytest.fail) == [tmp_path / "build/c"]


def test_links_and_deep_folders_are_named_and_left_out(tmp_path):
    root, warnings = write(tmp_path, {"key": "x", "in/a": "x", "in/" + "d/" * 40 + "b": "x"}) / "in", []
    (root / "link").symlink_to(tmp_path / "key")
    (root / "loop").symlink_to(root)
    assert folders.files_in(root, warnings.append) == [root / "a"]
    assert ["folders deep" in warnings[0], "link is a link" in warnings[1], len(warnings)] == [True, True, 3]


@pytest.mark.parametrize(
    "expected",
    [
        [
            "The key, e.g. the spare,\nis in the shed. ",
            "Ask Dr. Lee about it!\n",
            '"Is the door locked?" ',
            "Nobody here has tried.",
        ],
        ["# Things to do today\n", "- oil the bicycle chain\n", "2. water the tomatoes\n", "Call the dentist back"],
        ["备用钥匙挂在棚子里。", "每月给链条上油。"],
    ],
)
def test_a_passage_is_cut_into_sentences(expected):
    assert sentences("".join(expected)) == [" ".join(each.split()) for each in expected]
