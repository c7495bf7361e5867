"""The index of passages: a cache in SQLite, by their words (FTS5) and by their vectors.

A file's passages and a batch's vectors are each written in one transaction, so work resumes after a kill.
"""

import contextlib
import json
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mobile_llm.apps.documents import folders, formats
from mobile_llm.apps.documents.passages import Passage, passages
from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import cache_dir

if TYPE_CHECKING:
    from mobile_llm.graph import Floats

VERSION = 4  # of the tables, and of the way that files are read and cut
WAIT_SECONDS = 120  # for another process's transaction
COMMIT_BYTES = 2_000_000  # of files
SAMPLED_PASSAGES = 1000  # for the mean vector
MAX_QUERY_WORDS = 48
SETTINGS = "PRAGMA page_size = 16384; PRAGMA secure_delete = ON; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS roots (path BLOB PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY, path BLOB UNIQUE, stamp TEXT, problem BLOB);
    CREATE TABLE IF NOT EXISTS passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file INTEGER, number INTEGER, first INTEGER, last INTEGER, text TEXT);
    CREATE INDEX IF NOT EXISTS by_file ON passages (file, number);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (
        text, name, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M*'");
    CREATE TABLE IF NOT EXISTS vectors (passage INTEGER, embedder TEXT, codes BLOB, UNIQUE (passage, embedder));
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
IN_SCOPE = "file IN (SELECT value FROM json_each(?))"
# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana and ideographs; and Hangul, whose words
# take endings. Each character is indexed as a word, and a query asks for pairs of them.
UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff]+)"
)
# They say nothing of a topic, and cost the most to look up.
STOP_WORDS = frozenset(
    """a about an and are as at be by can could did do does for from had has have how i in is it its me much my of on or
    our s should that the their there these this to was we were what when where which who whom why will with would you
    your""".split()  # noqa: SIM905
)

Scope = Sequence[int]  # the ids of files


class Found(NamedTuple):
    path: Path
    number: int  # within its file
    passage: Passage


class Entry(NamedTuple):
    """A file or folder that was indexed."""

    path: Path
    files: int
    passages: int
    embedded: int  # by any model


def index_path() -> Path:
    return cache_dir() / "documents" / f"index-{VERSION}.sqlite"


@contextlib.contextmanager
def opened() -> Iterator["Index"]:
    """For one thread and one job. What is not committed by its end is undone."""
    path = index_path()
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not path.exists():  # closing a descriptor of a file that is in use would drop SQLite's locks on it
        path.touch(0o600)
    try:
        with contextlib.closing(sqlite3.connect(path, WAIT_SECONDS, isolation_level="IMMEDIATE")) as db:
            db.executescript(SETTINGS)
            if not db.execute("PRAGMA user_version").fetchone()[0]:
                db.executescript(SCHEMA)
            yield Index(db)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 255 in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            remove_all()
            raise DamagedIndexError("The index of documents was damaged, and is removed. Try again.") from None
        raise MobileLLMError(f"The index of documents failed: {error}. Check the room in {path.parent}.") from None


class DamagedIndexError(MobileLLMError):
    pass


def remove_all() -> None:
    for path in index_path().parent.glob("index-*"):
        path.unlink(missing_ok=True)


class Index:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def update(
        self, roots: Sequence[Path], warn: Callable[[str], None], progress: Callable[[str, int, int], None]
    ) -> Scope:
        """Follows the files under these absolute paths as they are now."""
        scope: dict[Path, int] = {}
        changed: dict[Path, tuple[str, int]] = {}
        for root in roots:
            known = self._files_under(root)
            if not os.path.exists(root):
                warn(f"{root} is no longer there.")
                self.remove(root)
                continue
            for path in folders.files_in(root, warn):
                file, stamp, problem = known.pop(path, (0, "", None))
                if (state := _state_of(path))[0] != stamp:
                    changed[path] = state
                    continue
                scope[path] = file
                if problem:
                    warn(os.fsdecode(problem))
            if not self.db.execute("SELECT 1 FROM roots WHERE path = ?", [bytes(root)]).fetchone():
                self.db.execute("INSERT OR IGNORE INTO roots VALUES (?)", [bytes(root)])
            # A file that is now hidden from this root may still belong to one inside it.
            inner = (
                {other for other in self._roots() if other != root and other.is_relative_to(root)} if known else set()
            )
            self._forget(
                [file for path, (file, _, _) in known.items() if not (inner & {path, *path.parents} and path.exists())]
            )
            self.db.commit()
        done, committed, total = 0, 0, sum(size for _, size in changed.values())
        for path, (stamp, size) in changed.items():
            progress("Indexing", done, total + 1)
            problems: list[str] = []
            if formats.format_of(path) is not formats.PLAIN:  # it is slow to read, and others may be waiting to write
                self.db.commit()
            try:
                found = [each for each in passages(formats.blocks(path, problems.append)) if each.text.strip()]
            except formats.UnreadableError as error:
                found, problems = [], [str(error)]
            scope[path] = self._store(path, stamp, " ".join(problems), found)
            if problems:
                warn(" ".join(problems))
            if (done := done + size) - committed > COMMIT_BYTES:
                self.db.commit()
                committed = done
        self.db.commit()
        progress("Indexing", total + 1, total + 1)
        return [file for _, file in sorted(scope.items())]

    def scope_of(self, roots: Sequence[Path]) -> Scope:
        """As the index has it, with no look at the files."""
        return [file for root in roots for file, _, _ in self._files_under(root).values()]

    def count(self, scope: Scope) -> int:
        return self.db.execute(f"SELECT count(*) FROM passages WHERE {IN_SCOPE}", [json.dumps(scope)]).fetchone()[0]

    def unembedded(self, scope: Scope, embedder: str) -> list[int]:
        lacking = "NOT EXISTS (SELECT 1 FROM vectors WHERE passage = passages.id AND embedder = ?)"
        query = f"SELECT id FROM passages WHERE {IN_SCOPE} AND {lacking}"
        return [passage for (passage,) in self.db.execute(query, [json.dumps(scope), embedder])]

    def add_vectors(self, embedder: str, embedded: Mapping[int, "Floats"]) -> None:
        """For each passage, those of its sentences."""
        from mobile_llm.apps.documents import vectors

        rows = [(embedder, vectors.encode(own), passage) for passage, own in embedded.items()]
        self.db.executemany("INSERT OR IGNORE INTO vectors SELECT id, ?, ? FROM passages WHERE id = ?", rows)
        self.db.commit()

    def by_words(self, scope: Scope, question: str, most: int) -> list[int]:
        """The best passages by BM25."""
        if not (terms := _terms(question)):
            return []
        within = f"+rowid IN (SELECT id FROM passages WHERE {IN_SCOPE})"
        query = f"SELECT rowid FROM words WHERE words MATCH ? AND {within} ORDER BY bm25(words, 1, 0.5) LIMIT ?"
        match = " OR ".join(f'"{term}"' for term in terms)
        return [passage for (passage,) in self.db.execute(query, [match, json.dumps(scope), most])]

    def by_meaning(self, scope: Scope, embedder: str, questions: "Floats", most: int) -> list[list[int]]:
        """For each question, the passages that have the nearest sentences."""
        from mobile_llm.apps.documents import vectors

        query = f"SELECT id, codes FROM passages CROSS JOIN vectors ON passage = id WHERE {IN_SCOPE} AND embedder = ?"
        arguments = [json.dumps(scope), embedder]
        sample = self.db.execute(f"{query} AND id % ? = 0", [*arguments, self.count(scope) // SAMPLED_PASSAGES + 1])
        centre = vectors.mean([codes for _, codes in sample], questions.shape[1])
        return vectors.nearest(self.db.execute(query, arguments), questions, centre, most)

    def openings(self, scope: Scope, most: int) -> list[int]:
        """The first passages of the files."""
        query = f"SELECT id FROM passages WHERE {IN_SCOPE} AND number < ? ORDER BY number, file LIMIT ?"
        return [passage for (passage,) in self.db.execute(query, [json.dumps(scope), most, most])]

    def neighbours(self, passage: int) -> list[int]:
        """The passages after it and before it in its file."""
        query = """SELECT other.id FROM passages AS own JOIN passages AS other ON other.file = own.file
            AND other.number IN (own.number - 1, own.number + 1) WHERE own.id = ? ORDER BY other.number DESC"""
        return [found for (found,) in self.db.execute(query, [passage])]

    def fetch(self, ids: Sequence[int]) -> dict[int, Found]:
        """In the same order, less any that another process has removed."""
        query = """SELECT passages.id, files.path, number, first, last, text FROM json_each(?) AS asked
            CROSS JOIN passages ON passages.id = value JOIN files ON files.id = file ORDER BY asked.key"""
        rows = self.db.execute(query, [json.dumps(ids)])
        return {id: Found(_path(path), number, Passage(*rest)) for id, path, number, *rest in rows}

    def entries(self) -> list[Entry]:
        counted = f"""SELECT count(DISTINCT file), count(*),
            total(EXISTS (SELECT 1 FROM vectors WHERE passage = passages.id)) FROM passages WHERE {IN_SCOPE}"""
        scopes = {root: self.scope_of([root]) for root in self._roots()}
        return [
            Entry(root, *map(int, self.db.execute(counted, [json.dumps(scope)]).fetchone()))
            for root, scope in scopes.items()
        ]

    def remove(self, root: Path) -> bool:
        """Forgets everything under a path, and leaves none of its words on the disk. Whether there was anything."""
        files = self.scope_of([root])
        roots = [[bytes(each)] for each in self._roots() if each.is_relative_to(root)]
        self.db.executemany("DELETE FROM roots WHERE path = ?", roots)
        self._forget(files)
        if files:
            self.db.execute("INSERT INTO words (words) VALUES ('optimize')")  # until then FTS5 only marks them
        self.db.commit()
        if files:
            self.db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
        return bool(files or roots)

    def _roots(self) -> list[Path]:
        return [_path(path) for (path,) in self.db.execute("SELECT path FROM roots ORDER BY path")]

    def _files_under(self, root: Path) -> dict[Path, tuple[int, str, bytes | None]]:
        folder = bytes(root).rstrip(b"/")
        query = "SELECT path, id, stamp, problem FROM files WHERE path = ? OR (path > ? AND path < ?)"
        rows = self.db.execute(query, [folder, folder + b"/", folder + b"0"])  # "0" follows "/"
        return {_path(path): (file, stamp, problem) for path, file, stamp, problem in rows}

    def _store(self, path: Path, stamp: str, problem: str, found: list[Passage]) -> int:
        """A passage whose text is as before keeps its id, and so its vectors."""
        db = self.db
        db.execute("INSERT OR IGNORE INTO files (path) VALUES (?)", [bytes(path)])
        (file,) = db.execute("SELECT id FROM files WHERE path = ?", [bytes(path)]).fetchone()
        db.execute("UPDATE files SET stamp = ?, problem = ? WHERE id = ?", [stamp, os.fsencode(problem), file])
        old, name = defaultdict(list), _name_words(path)
        for passage, text in db.execute("SELECT id, text FROM passages WHERE file = ?", [file]):
            old[text].append(passage)
        for number, (first, last, text) in enumerate(found):
            if old.get(text):
                moved = [number, first, last, old[text].pop()]
                db.execute("UPDATE passages SET number = ?, first = ?, last = ? WHERE id = ?", moved)
                continue
            new = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)", [file, number, first, last, text])
            db.execute("INSERT INTO words (rowid, text, name) VALUES (?, ?, ?)", [new.lastrowid, _spaced(text), name])
        self._delete(sorted((passage, text) for text, ids in old.items() for passage in ids), name)
        return file

    def _forget(self, files: Scope) -> None:
        for file in files:
            for (path,) in self.db.execute("DELETE FROM files WHERE id = ? RETURNING path", [file]).fetchall():
                stale = self.db.execute("SELECT id, text FROM passages WHERE file = ? ORDER BY id", [file]).fetchall()
                self._delete(stale, _name_words(_path(path)))

    def _delete(self, stale: list[tuple[int, str]], name: str) -> None:
        """A table without content must be told the very words that it was given."""
        words = ((passage, _spaced(text), name) for passage, text in stale)
        self.db.executemany("INSERT INTO words (words, rowid, text, name) VALUES ('delete', ?, ?, ?)", words)
        for statement in ("DELETE FROM vectors WHERE passage = ?", "DELETE FROM passages WHERE id = ?"):
            self.db.executemany(statement, ([passage] for passage, _ in stale))


def _path(stored: bytes) -> Path:
    return Path(os.fsdecode(stored))


def _state_of(path: Path) -> tuple[str, int]:
    """A stamp that changes whenever the file does, and its size."""
    try:
        status = path.stat()
    except OSError as error:
        return f"error {error.errno}", 0
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", status.st_size


def _spaced(text: str) -> str:
    return text if text.isascii() else UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", text)


def _name_words(path: Path) -> str:
    return _spaced(path.stem.encode(errors="replace").decode())


def _terms(question: str) -> list[str]:
    import regex

    terms = []
    for index, part in enumerate(UNSPACED.split(question.lower())):  # other text and unspaced runs in turn
        if index % 2:
            terms += [" ".join(part[at : at + 2]) for at in range(max(len(part) - 1, 1))]
        else:
            terms += [word for word in regex.findall(r"[\p{L}\p{N}\p{M}]+", part) if word not in STOP_WORDS]
    return list(dict.fromkeys(terms))[-MAX_QUERY_WORDS:]  # a long message tends to end in its question
