"""Rotary position embeddings, with each way of stretching them to a longer context."""

import math

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.ops import Rope
from mobile_llm.models.source import ANOTHER_MODEL, MAX_POSITION, Source

SCALINGS = ("none", "linear", "yarn", "longrope")
DEFAULT_BASE = 10000.0
LEAST_BASE = 2.0
LEAST_FACTOR = 1e-6


def original_context(model: Source) -> int:
    """The context that the model had before it was stretched."""
    return model.count("rope.scaling.original_context_length", 0, least=0, most=MAX_POSITION) or model.trained_context


def short_context(model: Source) -> int:
    """The longest context for which LongRoPE uses its short factors."""
    if model.has("rope_factors_long.weight"):
        return min(original_context(model), model.trained_context)
    return model.trained_context


def base_frequencies(model: Source, key: str, base_key: str, head_size: int) -> tuple[NDArray[np.float64], float]:
    """`key` gives the number of values that turn."""
    turned = model.count(key, head_size, least=2, most=head_size)
    if turned % 2:
        raise model.absurd(key, turned, "even")
    base = model.number(base_key, DEFAULT_BASE, least=LEAST_BASE)
    return base ** (-np.arange(0, turned, 2) / turned), base


def local_rope(model: Source, head_size: int) -> Rope:
    """For sliding-window layers that have a base of their own and are never stretched."""
    frequencies, _ = base_frequencies(model, "rope.dimension_count_swa", "rope.freq_base_swa", head_size)
    return Rope(frequencies.astype(np.float32), neox=True)


def read_rope(model: Source, *, neox: bool, suffix: str = "") -> Rope:
    """Keys with the suffix take the place of the plain ones, where the file has them."""
    key, base_key = (
        key + suffix if f"{model.architecture}.{key}{suffix}" in model.file.metadata else key
        for key in ("rope.dimension_count", "rope.freq_base")
    )
    frequencies, base = base_frequencies(model, key, base_key, model.head_size)
    pairs = len(frequencies)
    scaling = model.get("rope.scaling.type", str, "linear")
    if scaling not in SCALINGS:
        raise model.refusal(f"uses the rope scaling {scaling[:80]!r}, which is not supported", ANOTHER_MODEL)
    factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0.0)) or 1.0
    if factor < LEAST_FACTOR:
        raise model.absurd("rope.scaling.factor", factor, f"at least {LEAST_FACTOR:g}")
    magnitude = model.number("rope.scaling.attn_factor", 1.0, most=100.0)

    if scaling == "yarn":
        ramp = yarn_ramp(model, pairs, base)
        frequencies *= 1 - ramp + ramp / factor
        magnitude *= yarn_magnitude(model, factor)
    elif scaling != "none":
        frequencies /= factor

    if model.has("rope_freqs.weight"):
        frequencies /= divisors(model, "rope_freqs.weight", pairs)
    elif scaling == "longrope" or model.has("rope_factors_long.weight"):
        short, long = (divisors(model, f"rope_factors_{kind}.weight", pairs) for kind in ("short", "long"))
        frequencies /= long if (model.context or 0) > original_context(model) else short
    return Rope(frequencies.astype(np.float32), neox, magnitude)


def divisors(model: Source, name: str, pairs: int) -> NDArray[np.float32]:
    values = model.floats(name, pairs)
    if values.min() < LEAST_FACTOR:
        raise model.refusal(f"has values in {name} that are not positive")
    return values


def yarn_ramp(model: Source, pairs: int, base: float) -> NDArray[np.float64]:
    """How far each pair is slowed: 0 if it turns many times within the original context, 1 if less than once."""

    def pair_that_turns(key: str, default: float) -> float:
        turns = model.number(f"rope.scaling.{key}", default, least=LEAST_FACTOR)
        return pairs * math.log(original_context(model) / (2 * math.pi * turns), base)

    low, high = pair_that_turns("yarn_beta_fast", 32.0), pair_that_turns("yarn_beta_slow", 1.0)
    if model.get("rope.scaling.yarn_truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return ((np.arange(pairs) - low) / max(high - low, 1e-3)).clip(0, 1)


def yarn_magnitude(model: Source, factor: float) -> float:
    """Converters write two things under one key: transformers' whole magnitude, and vLLM's factor that lessens it."""
    given = model.number("rope.scaling.yarn_attn_factor", 0.0, most=100.0)
    if given >= 1:
        return given
    growth = 0.1 * math.log(max(factor, 1.0))
    return (given or 1.0) * (1 + growth) / (1 + growth * model.number("rope.scaling.yarn_log_multiplier", 0.0))
