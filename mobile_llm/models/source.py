"""A file's hyperparameters and tensors, each checked as an architecture asks for it."""

from typing import Any

import numpy as np

from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.quants import is_supported
from mobile_llm.weights.tensor import Tensor

ANOTHER_FILE = "Download another GGUF file of the model."
ANOTHER_MODEL = "Use another model."
MAX_LAYERS = 512
MAX_WIDTH = 1 << 18
MAX_HEAD_SIZE = 1024
MAX_TAPS = 64
MAX_POSITION = (1 << 31) - 1


class Tensors:
    """The tensors whose names begin with a prefix. Those that nobody has asked for stay in `unused`."""

    def __init__(self, file: GGUFFile, prefix: str, unused: dict[str, Tensor], eps: float) -> None:
        self.file, self.prefix, self.unused, self.eps = file, prefix, unused, eps

    def refusal(self, cause: str, step: str = ANOTHER_FILE) -> MobileLLMError:
        return MobileLLMError(f"{self.file.path} {cause}. {step}")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """None stands for any size."""
        name = self.prefix + name
        tensor = self.file.tensors.get(name)
        if tensor is None:
            raise self.refusal(f"lacks the tensor {name}")
        sizes = zip(tensor.shape, shape, strict=True)
        if len(tensor.shape) != len(shape) or not all(size and wanted in (size, None) for size, wanted in sizes):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.refusal(f"has {name} in the shape {list(tensor.shape)}, but its header implies [{expected}]")
        if not is_supported(tensor.type):
            raise self.refusal(f"has {name} in the type {tensor.type.name}, which is not supported")
        self.unused.pop(name, None)
        return tensor

    def floats(self, name: str, *shape: int) -> Floats:
        """A small tensor, read now."""
        values = self.tensor(name, *shape).floats().reshape(shape)
        if not np.isfinite(values).all():
            raise self.refusal(f"has values in {self.prefix}{name} that are not finite")
        return values

    def skip(self, *beginnings: str) -> None:
        """Accept tensors that are known to play no part in the logits."""
        prefixes = tuple(self.prefix + beginning for beginning in beginnings)
        for name in [name for name in self.unused if name.startswith(prefixes)]:
            del self.unused[name]


class Source(Tensors):
    """The whole model. Keys are given without the architecture's name."""

    def __init__(
        self, file: GGUFFile, architecture: str, context: int | None, pictures: bool = False, *, drafting: bool = False
    ) -> None:
        super().__init__(file, "", dict(file.tensors), 0.0)
        self.architecture, self.context, self.pictures = architecture, context, pictures
        self.keys_read: set[str] = set()
        has_layer_norm = architecture in ("bert", "nomic-bert")
        self.eps = self.number(f"attention.layer_norm{'' if has_layer_norm else '_rms'}_epsilon", most=1.0)
        self.trained_context = self.count("context_length", most=MAX_POSITION)
        self.width = self.count("embedding_length")
        self._stored_layers = self.count("block_count", most=MAX_LAYERS)
        # Layers for multi-token prediction follow the model's own, and only draft tokens.
        self.nextn = 0 if drafting else self.count("nextn_predict_layers", 0, least=0, most=self._stored_layers - 1)
        self.layers = self._stored_layers - self.nextn
        self.skip(*(f"blk.{index}." for index in range(self.layers, self._stored_layers)))

        heads = self.per_layer("attention.head_count")
        kv_heads = self.per_layer("attention.head_count_kv", heads)
        hidden = self.per_layer("feed_forward_length", 0 if self.get("expert_count", int, 0) else ...)
        self.head_size = self.head_length("", self.width // max(*heads, 1))
        self.blocks = [
            Block(self, index, *sizes) for index, sizes in enumerate(zip(heads, kv_heads, hidden, strict=True))
        ]

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        self.keys_read.add(key)
        return self.file.get(f"{self.architecture}.{key}", kind, default)

    def absurd(self, key: str, value: object, rule: str) -> MobileLLMError:
        return self.refusal(f"gives {self.architecture}.{key} as {value}, but it must be {rule}")

    def count(self, key: str, default: Any = ..., *, least: int = 1, most: int = MAX_WIDTH) -> int:
        value = self.get(key, int, default)
        if not least <= value <= most:
            raise self.absurd(key, value, f"from {least} to {most}")
        return value

    def number(self, key: str, default: Any = ..., *, least: float = 0.0, most: float = 1e12) -> float:
        value = self.get(key, float, default)
        if not least <= value <= most:
            raise self.absurd(key, f"{value:g}", f"from {least:g} to {most:g}")
        return value

    def per_layer(self, key: str, default: Any = ...) -> list[int]:
        """A count or a flag for each layer, from one value or an array."""
        values = np.asarray(self.get(key, (int, bool, np.ndarray), default))
        if values.ndim == 0:
            values = np.full(self.layers, values)
        if len(values) not in (self.layers, self._stored_layers):
            raise self.absurd(key, f"{len(values)} values", f"one for each of {self._stored_layers} layers")
        if values.dtype.kind not in "biu" or values.min() < 0 or values.max() > MAX_WIDTH:
            raise self.absurd(key, f"{values.min()} to {values.max()}", f"whole numbers from 0 to {MAX_WIDTH}")
        return [int(value) for value in values[: self.layers]]

    def all_but_every(self, period: int) -> list[bool]:
        """True for each layer except the last of every `period`."""
        return [period == 0 or (index + 1) % period != 0 for index in range(self.layers)]

    def head_length(self, suffix: str, default: int) -> int:
        size = self.count(f"attention.key_length{suffix}", default, least=2, most=MAX_HEAD_SIZE)
        if (value_size := self.get(f"attention.value_length{suffix}", int, size)) != size:
            raise self.absurd(f"attention.value_length{suffix}", value_size, f"the keys' length, {size}")
        return size

    def window(self, default: int = 0) -> int | None:
        """The sliding window, unless there is none or it spans the whole context."""
        size = self.count("attention.sliding_window", default, least=0, most=MAX_POSITION)
        return size if 0 < size < max(self.trained_context, self.context or 0) else None

    def sliding(self, period: int) -> list[bool]:
        """Which layers have the window. The file may give flags, a period, or nothing."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.get(key, (int, np.ndarray), period), int):
            return self.all_but_every(self.count(key, period, least=0))
        return [bool(flag) for flag in self.per_layer(key)]

    def check_all_used(self) -> None:
        if self.unused:
            first, *others = self.unused
            more = f" (and {len(others)} more)" if others else ""
            raise self.refusal(
                f"has the tensor {first[:80]!r}{more}, which a {self.architecture} model does not use here",
                "Ignoring it could give wrong replies: use another model.",
            )


class Block(Tensors):
    """One layer."""

    def __init__(self, model: Source, index: int, heads: int, kv_heads: int, hidden: int) -> None:
        super().__init__(model.file, f"blk.{index}.", model.unused, model.eps)
        self.index, self.heads, self.kv_heads, self.hidden = index, heads, kv_heads, hidden
        self.head_size = model.head_size
