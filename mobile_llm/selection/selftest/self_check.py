"""Runs each distinct kernel of a program against NumPy. It belongs in a child process: drivers crash and hang."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mobile_llm import graph as ops
from mobile_llm.compiler.program import Buffer, Launch, Place, buffers_of
from mobile_llm.device import child
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Floats, Graph, KVType, Op
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig
from mobile_llm.kernels.library import TOP_CANDIDATES
from mobile_llm.runtime.gpu_runner import GroupTooLarge
from mobile_llm.runtime.kernel_backend import read_candidates
from mobile_llm.selection.selftest import values
from mobile_llm.selection.selftest.reference import Reference
from mobile_llm.selection.selftest.trials import Work, take_apart, turning_point
from mobile_llm.selection.synthetic import FAINT_ROW
from mobile_llm.selection.targets import Target

LOUD = 1e5  # beyond half precision
LOUD_HEAD = 300.0  # in queries and keys, whose product is then beyond it too
WRONG = 1e9  # the error of a result that is not a number, a guard value overwritten, or a wrong choice of candidates
BUILDING, CHECKING = "Building kernels", "Checking kernels"


@dataclass(frozen=True)
class Step:
    bucket: int
    count: int
    position: int = 0
    loud: bool = False


def examine(target: Target, parcel: tuple[list[Op], Graph], kv: KVType) -> dict[str, float] | int:
    """By the names of kernels, their worst error as a share of that allowed; or the limit of too large a group."""
    check = Check(target, parcel[1], kv)
    try:
        child.report((BUILDING, 0, 0))
        check.runner.build(check.trials.launches, lambda *progress: child.report(progress))
        return check.run()
    except GroupTooLarge as error:
        return error.limit
    finally:
        check.runner.close()


def steps(config: KernelConfig, subject: Op | Graph) -> Iterator[Step]:
    """Ragged and full counts of tokens in each bucket. What has a past also goes across a span and around its ring."""
    ragged = {bucket: bucket * 5 // 8 | 1 for bucket in config.buckets}
    if not isinstance(subject, ops.Attention | ops.Conv | ops.DeltaRule):
        for bucket in ragged:
            if bucket <= FEW_TOKENS or not isinstance(subject, Graph):
                yield from (Step(bucket, ragged[bucket]), Step(bucket, bucket, loud=True))
        return
    chunk, few = config.chunk, config.buckets[-2]
    early = [(bucket, count) for bucket in ragged for count in (ragged[bucket], bucket)]
    gap = turning_point(config) - 2 - sum(count for _, count in early)
    filling = [(chunk, min(chunk, gap - done)) for done in range(0, gap, chunk)]
    position = 0
    for bucket, count in [*early, *filling, (few, few), *early[:-1]]:
        yield Step(bucket, count, position)
        position += count
    if isinstance(
        subject, ops.Attention
    ):  # each overwrites the last: beside such a key, scores would be ill-conditioned
        yield from (Step(bucket, ragged[bucket], position, loud=True) for bucket in ragged)


class Check:
    def __init__(self, target: Target, graph: Graph, kv: KVType) -> None:
        self.graph, self.config, self.trials = graph, target.config, take_apart(target, graph, kv)
        self.program, self.runner = self.trials.program, target.runner()
        self.reference = Reference(graph, self.trials.context, kv, target.config.chunk)
        self.rng = np.random.default_rng(0)
        self.errors: dict[str, float] = defaultdict(float)

    @np.errstate(all="ignore")  # a faulty device returns anything
    def run(self) -> dict[str, float]:
        works, total = self.trials.works, len(self.trials.works)
        child.report((CHECKING, 0, total))
        buffers = {buffer: buffer.nbytes for buffer in [self.program.step, *buffers_of(self.trials.launches)]}
        self.runner.allocate(buffers, lambda *_: child.report((CHECKING, 0, total)))
        self.allocated = set(buffers)
        together: dict[object, list[Op | Graph]] = defaultdict(list)  # layers that share a cache go in step
        for subject in works:
            together[subject.cache if isinstance(subject, ops.Attention) else subject].append(subject)
        done = 0
        for subjects in together.values():
            for step in steps(self.config, subjects[0]):
                child.report((CHECKING, done, total))
                for subject in subjects:
                    if isinstance(subject, Graph):
                        self._try_head(works[subject][step.bucket], step)
                    else:
                        self._try(subject, works[subject][step.bucket], step)
            done += len(subjects)
        return dict(self.errors)

    def _try(self, op: Op, work: Work, step: Step) -> None:
        vocabulary = self.graph.vocabulary
        telling = [0, FAINT_ROW % vocabulary, vocabulary - 1]
        tokens = [*self.rng.integers(vocabulary, size=step.count).tolist(), *telling][-step.count :]
        known = self._feed(work, step, step.count, heads=isinstance(op, ops.Attention))
        self._launch(work.launches, step, [step.position, step.count, 0, 0, *tokens])
        self.reference.position = step.position
        for result, holder in work.results:
            expected, allowed = self.reference.expect(result, tokens, known)
            self._compare(work.name, holder, step, expected, allowed, whole=isinstance(op, ops.Attention))

    def _try_head(self, work: Work, step: Step) -> None:
        """The head takes tokens from the middle of a submission. The choice of candidates gets logits of its own."""
        first, pieces = 3, self.program.logits
        hidden = self._feed(work, step, first + step.count, heads=False)[self.graph.hidden][first:]
        choosing = Work([launch for launch in work.launches if launch.kernel.name.startswith("top")], [], [])
        product = Work([launch for launch in work.launches if launch not in choosing.launches], [], [])
        header, cuts = [0, 0, first, step.count], np.cumsum([rows for _, rows in pieces])[:-1]
        self._write({place.buffer: values.guarded(place.buffer) for place, _ in pieces})
        self._launch(product.launches, step, header)
        expected, allowed = (np.split(part, cuts, axis=1) for part in self.reference.expect_logits(hidden))
        for (place, _), own, margin in zip(pieces, expected, allowed, strict=True):
            self._compare(f"{product.name} (head)", place, step, own, margin)

        logits = self.rng.standard_normal((step.count, self.graph.vocabulary), np.float32) - 2
        logits[:, -1] = 9  # the winner, with a guard value after it
        spoilt = step.count - 1 if step.loud else None
        if spoilt is not None:
            logits[spoilt, self.graph.vocabulary // 2] = np.nan
        images = {place.buffer: values.guarded(place.buffer) for place, _ in pieces}
        for (place, rows), own in zip(pieces, np.split(logits, cuts, axis=1), strict=True):
            values.float_cells(images[place.buffer], place, step.count, rows)[...] = own.view(np.uint32)
        self._write({**images, self.program.found: np.zeros(self.program.found.nbytes // 4, np.uint32)})
        self._launch(choosing.launches, step, header)
        self._note(choosing.name, 0 if self._chose_well(logits, spoilt) else WRONG)

    def _chose_well(self, logits: Floats, spoilt: int | None) -> bool:
        found = read_candidates(self.program, self.runner, len(logits))
        for output, row in enumerate(logits):
            try:
                top = next(found)
            except DeviceError:
                return output == spoilt
            if output == spoilt or top is None or len(top.tokens) < min(TOP_CANDIDATES, len(row)):
                return False
            if sorted(top.tokens) != list(np.flatnonzero(row >= top.logits.min())) or any(
                row[top.tokens] != top.logits
            ):
                return False
        return True

    def _feed(self, work: Work, step: Step, count: int, *, heads: bool) -> dict[Op, Floats]:
        """Writes inputs that int8 holds exactly, so that no rounding of them needs an allowance, and guards results."""
        images = {_buffer(holder): values.guarded(_buffer(holder)) for _, holder in work.inputs + work.results}
        known: dict[Op, Floats] = {}
        bf16 = any(launch.kernel.name == "round_bf16" for launch in work.launches)
        for op, holder in work.inputs:
            if op not in known:
                known[op] = self._draw(count, op.width, step.loud, heads, bf16)
            cells = self._cells(images[_buffer(holder)], holder, step.bucket, known[op].shape)
            cells[...] = known[op].view(np.uint32) if isinstance(holder, Place) else values.to_records(known[op])
        self._write(images)
        return known

    def _draw(self, count: int, width: int, loud: bool, heads: bool, bf16: bool) -> Floats:
        x = self.rng.standard_normal((count, width), np.float32)
        if heads:  # on a grid, many values would lie just between two of a quantised cache's levels
            x[-1] = LOUD_HEAD if loud else x[-1]
            return x
        if loud:
            for row in x[::-2]:
                row[self.rng.integers(width, size=3)] = LOUD * self.rng.uniform(-1.5, 1.5, 3)
        records = values.to_records(x)
        if bf16:  # which holds any code times a power of two
            records[..., 8] &= 0xFF800000
        return values.from_records(records, width)

    def _write(self, images: dict[Buffer, values.Words]) -> None:
        for buffer, words in images.items():
            if buffer in self.allocated:  # a value may be held in a form that these kernels do not take
                self.runner.write(buffer, words)

    def _launch(self, launches: list[Launch], step: Step, header: list[int]) -> None:
        self.runner.write(self.program.step, np.array(header, np.int32))
        last_span = (step.position + step.count - 1) // self.program.span
        self.runner.start(self.runner.prepare([(launch, launch.groups(step.count, last_span)) for launch in launches]))
        self.runner.wait()

    def _cells(self, words: values.Words, holder: Place | Buffer, bucket: int, shape: tuple[int, ...]) -> values.Words:
        if isinstance(holder, Place):
            return values.float_cells(words, holder, *shape)
        return values.record_cells(words, self.config.record_tokens(bucket), *shape)

    def _compare(
        self, name: str, holder: Place | Buffer, step: Step, expected: Floats, allowed: Floats, *, whole: bool = False
    ) -> None:
        """If `whole`, the error allowed is that of each token's values together."""
        words = self.runner.read(_buffer(holder), 0, 4 * values.word_count(_buffer(holder))).view(np.uint32)
        cells = self._cells(words, holder, step.bucket, expected.shape)
        if isinstance(holder, Place):
            errors = np.abs(cells.view(np.float32) - expected)
        else:
            errors = np.abs(values.from_records(cells, expected.shape[1]) - expected)
            errors = np.maximum(errors - values.rounding(np.abs(expected) + allowed), 0)
            self._note(name, 0 if values.sums_agree(cells) else WRONG)
        shares = errors / np.maximum(allowed, 1e-30)
        self._note(name, float((np.sqrt(np.mean(shares * shares, axis=1)) if whole else shares).max()))
        cells[...] = values.GUARD
        self._note(name, 0 if (words == values.GUARD).all() else WRONG)

    def _note(self, name: str, error: float) -> None:
        self.errors[name] = max(self.errors[name], WRONG if math.isnan(error) else min(error, WRONG))


def _buffer(holder: Place | Buffer) -> Buffer:
    return holder.buffer if isinstance(holder, Place) else holder
