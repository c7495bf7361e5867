#!/usr/bin/env python3
"""How many rows of a Q8_0 head survive an exact screen on their high bits, and what share of a token's bytes it saves.

A row's coarse logit takes each quant's low bits as their middle value. What they can add is bounded in two ways, and
the tighter counts: each block by its scale and the sum of its activations' sizes, and the whole row by Cauchy-Schwarz,
from a norm kept for each row. The bar is the lowest exact logit of the coarse top k. The bytes assume that the low bits
of just the survivors are read, in whole tiles of 32 rows as the kernels hold them, or row by row in another layout.
"""

import argparse
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from mobile_llm import Tokenizer, models
from mobile_llm import graph as ops
from mobile_llm.runtime.numpy_backend import NumpyBackend
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.tensor import Tensor

TILE = 32


def hidden_states(graph: ops.Graph, tokens: list[int]) -> np.ndarray:
    width = graph.hidden.width
    identity = Tensor.from_array("identity", Type.F32, (width, width), np.eye(width, dtype=np.float32))
    return np.concatenate(
        list(NumpyBackend(ops.Graph(graph.hidden, identity), len(tokens), chunk=len(tokens)).score(tokens))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    file = GGUFFile(args.model)
    graph, prose = models.load(file).graph, Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    head = graph.head
    if head.type != Type.Q8_0:
        parser.exit(1, f"The head is {head.type.name}. Give a file whose head is Q8_0.\n")
    x = hidden_states(graph, Tokenizer(file).encode_prompt(prose)[: args.tokens])
    blocks = head.read(0, head.rows).reshape(head.rows, -1, 34)
    scales, quants = blocks[..., :2].view(np.float16).astype(np.float32), blocks[..., 2:].view(np.int8)
    exact, token_bytes = x @ head.floats().T, sum(tensor.nbytes for tensor in file.tensors.values())
    print(f"{args.model.name}: {head.rows} rows, {head.nbytes / token_bytes:.0%} of a token's bytes, {len(x)} tokens")
    for high in (3, 4, 5, 6):
        reach = ((1 << 8 - high) - 1) / 2
        rest = (((quants & (1 << 8 - high) - 1) - np.float32(reach)) * scales).reshape(head.rows, -1)
        coarse = exact - x @ rest.T
        by_blocks = reach * np.abs(x).reshape(len(x), -1, 32).sum(axis=2) @ np.abs(scales[..., 0]).T
        highest = coarse + np.minimum(by_blocks, np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(rest, axis=1)))
        low_share = head.rows * head.cols * (8 - high) / 8 / token_bytes
        for k in (1, 40):
            bar = np.take_along_axis(exact, np.argpartition(-coarse, k)[:, :k], axis=1).min(axis=1, keepdims=True)
            alive = highest >= bar
            counts, tiles = alive.sum(axis=1), np.logical_or.reduceat(alive, np.arange(0, head.rows, TILE), axis=1)
            by_rows, by_tiles = (low_share * (1 - read.mean()) - 2 * head.rows / token_bytes for read in (alive, tiles))
            print(
                f"{high} high bits, top {k}: median {np.median(counts):.0f} rows, 90th percentile "
                f"{np.percentile(counts, 90):.0f}, worst {counts.max()}; "
                f"saves {by_tiles:.1%} by tiles, {by_rows:.1%} by rows"
            )


if __name__ == "__main__":
    main()
