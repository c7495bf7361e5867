#!/usr/bin/env python3
"""Write a llama model with random weights in the shape of a real one, as a GGUF file that llama.cpp loads too."""

import argparse
from pathlib import Path

from mobile_llm.errors import MobileLLMError
from mobile_llm.models.shapes import SHAPES, TYPES, RandomFile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, type=str.upper)
    parser.add_argument("path", type=Path, help="the file to write; it must not exist")
    parser.add_argument("--type", choices=TYPES, type=str.upper, default="Q4_0")
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    parser.add_argument("--vocabulary", type=int, help="in place of the shape's")
    args = parser.parse_args()
    if args.path.exists():
        parser.exit(1, f"{args.path} exists. Remove it, or give another path.\n")
    try:
        RandomFile(args.shape, args.type, layers=args.layers, vocabulary=args.vocabulary).write(args.path)
    except (MobileLLMError, OSError) as error:
        args.path.unlink(missing_ok=True)
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
