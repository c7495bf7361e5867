"""Elementwise functions in NumPy. The kernels' own are in common.cl."""

from typing import Literal

import numpy as np

from mobile_llm.graph import Floats

Activation = Literal["none", "silu", "gelu", "gelu_erf", "gelu_quick", "sigmoid"]  # as in ggml, gelu is the tanh form

ERFC_TERMS = np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], np.float32)


def sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def normal_cdf(x: Floats) -> Floats:
    """Within 1e-7, by Abramowitz and Stegun's 7.1.26: NumPy has no erf."""
    tail = 0.5 * np.polyval(ERFC_TERMS, 1 / (1 + 0.231641888 * np.abs(x))) * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


def activate(x: Floats, activation: Activation) -> Floats:
    match activation:
        case "none":
            return x
        case "sigmoid":
            return sigmoid(x)
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
        case "gelu_erf":
            return x * normal_cdf(x)
        case "gelu_quick":
            return x * sigmoid(1.702 * x)


def softcap(x: Floats, cap: float) -> Floats:
    return cap * np.tanh(x / cap) if cap else x
