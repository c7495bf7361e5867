"""An executable driven with a single sequence, which is all that most tests of kernels need."""

from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.numpy_executable import NumpyExecutable


class OneSequence:
    """It has the executable's attributes too."""

    def __init__(self, executable):
        self.executable, self.cache = executable, executable.new_cache()
        self.cache.allowance = lambda taken: 1 << 30
        self.sequence = self.cache.new_sequence()

    def __getattr__(self, name):
        return getattr(self.executable, name)

    @property
    def position(self):
        return self.sequence.length

    @property
    def earliest(self):
        return self.cache.earliest(self.sequence)

    def rewind(self, position):
        self.cache.truncate(self.sequence, position)

    def submit(self, tokens, outputs, **options):
        """More than a few tokens are a prompt."""
        options.setdefault("prefill", len(tokens) > FEW_TOKENS)
        batch = Batch([Extension(self.sequence, list(tokens), outputs)], **options)
        self.outputs = self.executable.run(batch, self.cache)

    def wait(self):
        self.outputs.wait()

    def candidates(self):
        return self.outputs.candidates()

    def logits(self, output):
        return self.outputs.logits(output)

    def score(self, tokens):
        """The logits of all the tokens, read as a prompt, a few rows at a time."""
        self.submit(tokens, 0, prefill=True, whole=True)
        rows = range(len(tokens))
        return (self.outputs.head(rows[start : start + FEW_TOKENS]) for start in rows[::FEW_TOKENS])


def open_numpy(*arguments, **options):
    return OneSequence(NumpyExecutable(*arguments, **options))
