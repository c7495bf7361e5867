"""Runs each distinct kernel of a program against NumPy. It belongs in a child process: drivers crash and hang."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mobile_llm.compiler import ops
from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.compiler.program import Buffer, Extent, Launch, Place, buffers_of
from mobile_llm.device import child
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Floats, Graph, KVType, Op
from mobile_llm.kernels.abi import TOP_BEST, TOP_CANDIDATES
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig
from mobile_llm.kernels.widening import NOISE_LIMIT
from mobile_llm.runtime.candidates import read_candidates, read_slots
from mobile_llm.runtime.gpu_runner import GroupTooLarge
from mobile_llm.runtime.kv_cache import KVCache
from mobile_llm.runtime.numpy_executable import HostMemory, state_buffers
from mobile_llm.selection.selftest import values
from mobile_llm.selection.selftest.reference import TOLERANCE, Reference
from mobile_llm.selection.selftest.trials import Work, take_apart, turning_point
from mobile_llm.selection.synthetic import FAINT_ROW
from mobile_llm.selection.targets import Target
from mobile_llm.weights.quants.layout import layout_of

LOUD = 1e5  # beyond half precision
LOUD_HEAD = 300.0  # in queries and keys, whose product is then beyond it too
MOST_TOKENS = 1024  # of any step: a picture's thousands would take the reference a gigabyte
ENCODER_TOKENS = 512  # enough for every kind of page; the reference's time grows with their square
WRONG = 1e9  # the error of a result that is not a number, a guard value overwritten, or a wrong choice of candidates
CHOOSING_KERNELS = ("top_peaks", "top_select")
BUILDING, CHECKING = "Building kernels", "Checking kernels"


@dataclass(frozen=True)
class Step:
    bucket: int
    count: int
    company: int = 0  # how many of the tokens are a second sequence's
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


def steps(config: KernelConfig, buckets: list[int], op: Op) -> Iterator[Step]:
    """Ragged and full counts of tokens in each bucket. What has a past also goes across a KV split and its window."""
    ragged = {bucket: bucket * 5 // 8 | 1 for bucket in buckets}
    if isinstance(op, ops.EncoderAttention):
        for bucket in buckets:
            tokens = min(bucket, ENCODER_TOKENS)
            yield from (Step(bucket, tokens, company=tokens // 5), Step(bucket, tokens * 5 // 8 | 1, loud=True))
        return
    if not op.state:
        for bucket in buckets:
            tokens = min(bucket, MOST_TOKENS)
            yield from (Step(bucket, tokens * 5 // 8 | 1), Step(bucket, tokens, loud=True))
        return
    chunk, few = buckets[-1], max(bucket for bucket in buckets if bucket <= FEW_TOKENS)
    early = [Step(bucket, count) for bucket in buckets for count in (ragged[bucket], bucket)]
    gap = turning_point(config) - 2 - sum(step.count for step in early)
    yield from early
    yield from (Step(chunk, min(chunk, gap - done)) for done in range(0, gap, chunk))
    yield Step(few, few)
    yield from (replace(step, company=step.count // 3) for step in early[:-1])
    if isinstance(op, ops.Attention):
        yield from (Step(bucket, ragged[bucket], loud=True) for bucket in buckets)


class Past:
    """Two sequences in a KV cache. Their pages lie between each other, so a kernel must follow the page tables."""

    def __init__(self, cache: KVCache) -> None:
        self.cache, self.own, self.other = cache, cache.new_sequence(), cache.new_sequence()
        cache.allowance = lambda taken: 1 << 40
        cache.reserve(self.other, 1)

    def batch(self, step: Step, tokens: list[int], op: Op) -> Batch:
        """A loud step is made on a fork: beside such a key, later scores would be ill-conditioned."""
        own = self.cache.fork(self.own) if step.loud else self.own
        extensions = [Extension(self.other, tokens[: step.company]), Extension(own, tokens[step.company :])]
        if step.company and isinstance(op, ops.Attention):
            extensions[1] = _as_picture(extensions[1], bidirectional=step.bucket > FEW_TOKENS)
        batch = Batch([each for each in extensions if each.tokens], prefill=step.bucket > FEW_TOKENS)
        for extension in batch.extensions:
            self.cache.reserve(extension.sequence, len(extension.tokens))
            self.cache.advance(extension.sequence, len(extension.tokens))
        return batch


class Check:
    def __init__(self, target: Target, graph: Graph, kv: KVType) -> None:
        self.graph, self.kv, self.trials = graph, kv, take_apart(target, graph, kv)
        self.program, self.config, self.runner = self.trials.program, self.trials.program.config, target.runner()
        self.host = HostMemory()
        self.rng = np.random.default_rng(0)
        self.errors: dict[str, float] = defaultdict(float)

    @np.errstate(all="ignore")  # a faulty device returns anything
    def run(self) -> dict[str, float]:
        works, total = self.trials.works, len(self.trials.works)
        child.report((CHECKING, 0, total))
        buffers = {buffer: buffer.nbytes for buffer in [self.program.step, *buffers_of(self.trials.launches)]}
        self.runner.allocate(buffers, lambda *_: child.report((CHECKING, 0, total)))
        self.allocated = set(buffers)
        together: dict[object, list[Op]] = defaultdict(list)  # layers that share a cache go in step
        for op in works:
            together[op.state or op].append(op)
        done = 0
        for group in together.values():
            pasts = self._pasts(group)
            for step in steps(self.config, list(works[group[0]]), group[0]):
                child.report((CHECKING, done, total))
                if group[0] is self.graph.head:
                    self._try_head(group[0], works[group[0]][step.bucket], step)
                    continue
                tokens = self._tokens(group[0], step.count)
                batches = [past.batch(step, tokens, group[0]) for past in pasts]
                for op in group:
                    self._try(op, works[op][step.bucket], step, *batches)
            done += len(group)
        return dict(self.errors)

    def _pasts(self, group: list[Op]) -> tuple[Past, Past]:
        """On the device and for the reference, with the states of these operations alone."""
        used = buffers_of(launch for op in group for work in self.trials.works[op].values() for launch in work.launches)
        states = [state for state in self.program.states if state.buffer in used]
        expected = state_buffers([op.state for op in group if op.state], self.trials.context, self.kv)
        self.host = HostMemory()
        self.host.add(expected)
        return Past(KVCache(states, self.runner)), Past(KVCache(list(expected.values()), self.host))

    def _tokens(self, op: Op, count: int) -> list[int]:
        rows = op.table.rows if isinstance(op, ops.Embed) else 1
        return [*self.rng.integers(rows, size=count).tolist(), 0, FAINT_ROW % rows, rows - 1][-count:]

    def _try(self, op: Op, work: Work, step: Step, batch: Batch, same_batch: Batch) -> None:
        """`same_batch` has the reference's pages."""
        reference = Reference(same_batch, self.kv, self.host.page)
        attends = isinstance(op, ops.Attention | ops.EncoderAttention)
        reference.int8_attention = any(launch.kernel.name == "attention_pack" for launch in work.launches)
        # Every token of an encoder would see a loud key, and its scores would be ill-conditioned.
        only_loud, rotation = (op.q, op.rotation) if isinstance(op, ops.EncoderAttention) else (None, None)
        reference.values = self._feed(work, step, step.count, heads=attends, only_loud=only_loud, rotation=rotation)
        self._launch(work.launches, batch)
        for result, holder in work.results:
            expected, allowed = reference.expect(result)
            config = self.program.config_for(result)
            widened = any(config.widens(layout_of(weight.type), step.bucket) for weight in result.matrices)
            if mixes := isinstance(result, ops.Experts):
                allowed = reference.allowed_of_experts(result, widened=widened and not self.config.in_groups)
            elif widened:
                allowed = allowed * np.float32(NOISE_LIMIT / TOLERANCE)
            self._compare(work.name, holder, step, expected, allowed, whole=attends or mixes)

    def _try_head(self, head: Op, work: Work, step: Step) -> None:
        """The head takes tokens from the middle of a batch. The choice of candidates gets logits of its own."""
        first, pieces = 3, self.program.logits
        batch = Batch([Extension(SequenceState(), [0] * (first + step.count), step.count)])
        reference = Reference(batch, self.kv, self.host.page)
        fed = self._feed(work, step, first + step.count, heads=False)
        reference.values = {op: rows[first:] for op, rows in fed.items()}
        choosing = Work([launch for launch in work.launches if launch.kernel.name in CHOOSING_KERNELS], [], [])
        product = Work([launch for launch in work.launches if launch not in choosing.launches], [], [])
        cuts = np.cumsum([rows for _, rows in pieces])[:-1]
        self._write({place.buffer: values.guarded(place.buffer) for place, _ in pieces})
        self._launch(product.launches, batch)
        expected, allowed = (np.split(part, cuts, axis=1) for part in reference.expect(head))
        for (place, _), own, margin in zip(pieces, expected, allowed, strict=True):
            self._compare(f"{product.name} (head)", place, step, own, margin)

        logits = self.rng.standard_normal((step.count, head.width), np.float32) - 2
        logits[:, -1] = 9  # the winner, with a guard value after it
        spoilt = step.count - 1 if step.loud else None
        if spoilt is not None:
            logits[spoilt, head.width // 2] = np.nan
        images = {place.buffer: values.guarded(place.buffer) for place, _ in pieces}
        for (place, rows), own in zip(pieces, np.split(logits, cuts, axis=1), strict=True):
            values.float_cells(images[place.buffer], place, step.count, rows)[...] = own.view(np.uint32)
        self._write({**images, self.program.candidates: np.zeros(self.program.candidates.nbytes // 4, np.uint32)})
        self._launch(choosing.launches, batch)
        self._note(choosing.name, 0 if self._chose_well(logits, spoilt) else WRONG)

    def _chose_well(self, logits: Floats, spoilt: int | None) -> bool:
        found = read_candidates(self.program, self.runner, len(logits))
        best = read_slots(self.program, self.runner, len(logits))[:, 0, TOP_BEST]
        for output, row in enumerate(logits):
            try:
                top = next(found)
            except DeviceError:
                return output == spoilt
            if output == spoilt or top is None or len(top.tokens) < min(TOP_CANDIDATES, len(row)):
                return False
            if best[output] != row[: self.program.logits[0][1]].argmax():
                return False
            if sorted(top.tokens) != list(np.flatnonzero(row >= top.logits.min())) or any(
                row[top.tokens] != top.logits
            ):
                return False
        return True

    def _feed(
        self,
        work: Work,
        step: Step,
        count: int,
        *,
        heads: bool,
        only_loud: Op | None = None,
        rotation: Op | None = None,
    ) -> dict[Op, Floats]:
        """Writes inputs that int8 holds exactly, so that no rounding of them needs an allowance, and guards results."""
        images = {_buffer(holder): values.guarded(_buffer(holder)) for _, holder in work.inputs + work.results}
        known: dict[Op, Floats] = {}
        bf16 = any(launch.kernel.name == "round_bf16" for launch in work.launches)
        for op, holder in work.inputs:
            if op is rotation:  # any other values would also stretch the queries and keys
                angles = self.rng.uniform(-np.pi, np.pi, (count, op.width // 2))
                known[op] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
            elif op not in known:
                known[op] = self._draw(count, op.width, step.loud and only_loud in (None, op), heads, bf16)
            cells = self._cells(images[_buffer(holder)], holder, step.bucket, known[op].shape)
            cells[...] = known[op].view(np.uint32) if isinstance(holder, Place) else values.to_q8(known[op])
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
        q8 = values.to_q8(x)
        if bf16:  # which holds any code times a power of two
            q8[..., 8] &= 0xFF800000
        return values.from_q8(q8, width)

    def _write(self, images: dict[Buffer, values.Words]) -> None:
        for buffer, words in images.items():
            if buffer in self.allocated:  # a value may be held in a form that these kernels do not take
                self.runner.write(buffer, words)

    def _launch(self, launches: list[Launch], batch: Batch) -> None:
        self.runner.write(self.program.step, batch.step(self.program.retentions, batch.outputs))
        extent = Extent(
            len(batch.outputs or batch.tokens), len(batch.extensions), batch.last_position // self.program.split
        )
        self.runner.start(self.runner.prepare([(launch, launch.groups(extent)) for launch in launches]))
        self.runner.wait()

    def _cells(self, words: values.Words, holder: Place | Buffer, bucket: int, shape: tuple[int, ...]) -> values.Words:
        if isinstance(holder, Place):
            return values.float_cells(words, holder, *shape)
        return values.q8_cells(words, self.config.q8_tokens(bucket), *shape)

    def _compare(
        self, name: str, holder: Place | Buffer, step: Step, expected: Floats, allowed: Floats, *, whole: bool = False
    ) -> None:
        """If `whole`, the error allowed is that of each token's values together."""
        words = self.runner.read(_buffer(holder), 0, 4 * values.word_count(_buffer(holder))).view(np.uint32)
        cells = self._cells(words, holder, step.bucket, expected.shape)
        if isinstance(holder, Place):
            errors = np.abs(cells.view(np.float32) - expected)
        else:
            errors = np.abs(values.from_q8(cells, expected.shape[1]) - expected)
            errors = np.maximum(errors - values.rounding(np.abs(expected) + allowed), 0)
            self._note(name, 0 if values.sums_agree(cells) else WRONG)
        shares = errors / np.maximum(allowed, 1e-30)
        self._note(name, float((np.sqrt(np.mean(shares * shares, axis=1)) if whole else shares).max()))
        cells[...] = values.GUARD
        self._note(name, 0 if (words == values.GUARD).all() else WRONG)

    def _note(self, name: str, error: float) -> None:
        self.errors[name] = max(self.errors[name], WRONG if math.isnan(error) else min(error, WRONG))


def _as_picture(extension: Extension, *, bidirectional: bool) -> Extension:
    positions = extension.sequence.length + np.arange(len(extension.tokens))
    on_axes = np.stack([positions, positions // 2, positions // 3], axis=1)
    return extension._replace(bidirectional=bidirectional, rope_positions=on_axes)


def _buffer(holder: Place | Buffer) -> Buffer:
    return holder.buffer if isinstance(holder, Place) else holder
