"""Elementwise functions in NumPy. The kernels' own are in common.cl."""

from typing import Literal

import numpy as np

from mobile_llm.graph import Floats

Activation = Literal["none", "silu", "gelu", "sigmoid"]  # gelu is the tanh form


def sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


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


def softcap(x: Floats, cap: float) -> Floats:
    return cap * np.tanh(x / cap) if cap else x
