"""Passes a drafter's guesses from step to step on a GPU, so that a round of drafting and checking takes one wait.

It needs no kernel. The head leaves its best token in the candidates, and copies within the queue take that to the
drafter's next step, to a word of the target's candidates, and from there to the target's step.
"""

from typing import Self

import numpy as np

from mobile_llm.compiler.program import Copy, Program
from mobile_llm.kernels.abi import STEP_HEADER, TOKEN_ID, TOKEN_WORDS, TOP_BEST, TOP_GUESS, TOP_SLOTS
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.runtime.kernel_executable import KernelExecutable


class Relay:
    def __init__(self, runner: GPURunner, drafter: Program, target: Program) -> None:
        self._runner, self._drafter, self._target = runner, drafter, target
        self.reaches_target = not target.host_reads_ids  # or the host must fetch the guesses, which is a second wait

    @classmethod
    def between(cls, drafter: Executable, target: Executable) -> Self | None:
        """None on a CPU, where a wait costs nothing, and for a drafter whose embeddings the host looks up."""
        if not (isinstance(drafter, KernelExecutable) and isinstance(target, KernelExecutable)):
            return None
        if not isinstance(target.runner, GPURunner) or drafter.program.host_reads_ids:
            return None
        return cls(target.runner, drafter.program, target.program)

    def keep_guess(self, output: int) -> None:
        """That of the drafter's latest step, as the token that is to follow this output of the target's next."""
        self._runner.transfer(
            Copy(self._drafter.candidates, 4 * TOP_BEST, self._target.candidates, self._at(output), 4)
        )

    def feed_back(self, row: int) -> list[Copy]:
        """For the drafter's next step: its latest guess, and its hidden state in this row if it reads one."""
        drafter = self._drafter
        copies = [Copy(drafter.candidates, 4 * TOP_BEST, drafter.step, _token_id(0), 4)]
        if into := drafter.named_inputs.get("hidden"):
            place, width = drafter.outputs["hidden"]
            copies.append(Copy(place.buffer, 4 * (place.at + row * place.stride), into.buffer, 0, 4 * width))
        return copies

    def hand_over(self, output: int, rows: range) -> list[Copy]:
        """For the target's step: the guesses that were kept from this output on, as the tokens of these rows."""
        target = self._target
        return [
            Copy(target.candidates, self._at(at), target.step, _token_id(row), 4) for at, row in enumerate(rows, output)
        ]

    def guesses(self, output: int, count: int) -> list[int]:
        words = self._runner.read(self._target.candidates, 0, self._at(output + count - 1) + 4).view(np.int32)
        return [int(words[self._at(at) // 4]) for at in range(output, output + count)]

    def _at(self, output: int) -> int:
        return 4 * (output * len(self._target.logits) * 2 * TOP_SLOTS + TOP_GUESS)


def _token_id(row: int) -> int:
    return 4 * (STEP_HEADER + row * TOKEN_WORDS + TOKEN_ID)
