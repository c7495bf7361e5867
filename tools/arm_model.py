"""Modelled cycles of an AArch64 program: QEMU says which instructions ran, and llvm-mca what they cost on a core.

The run is cut into paths at each branch backward, so a path is one turn of a loop, or the code between two loops.
Each distinct path is modelled as if it repeated. There are no caches, no memory and no mispredicted branches in this.
"""

import re
import subprocess
import tempfile
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

CLANG, OBJDUMP, MCA = "clang-22", "llvm-objdump-22", "llvm-mca-22"
Paths = dict[tuple[str, ...], float]  # instructions, and how often they ran
WARM, TIMED = 3, 8  # repeats of a path: to fill the pipeline, and to count
NEGLIGIBLE = 3e-4  # of all instructions; a path with fewer is charged the others' mean cost
TRANSLATED = re.compile(rb"^IN:.*\n0x(\w+):.*\n(?:0x.*\n)*", re.MULTILINE)
ENTERED = re.compile(rb"\[\w+/(\w+)/")


def trace(command: list[Any], **options: Any) -> Paths:
    """`command` is QEMU, its options, and last the program."""
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([command[0], "-d", "in_asm,exec,nochain", "-D", file.name, *command[1:]], check=True, **options)
        log = file.read()
    blocks = {int(found[1], 16): found[0].count(b"\n") - 1 for found in TRANSLATED.finditer(log)}  # and their lengths
    entered = ENTERED.findall(log)
    addresses = {text: int(text, 16) for text in set(entered)}
    starts = np.array([addresses[text] for text in entered])
    cuts = [0, *(np.flatnonzero(starts[1:] <= starts[:-1]) + 1).tolist(), len(starts)]
    order, listing = starts.tolist(), _listing(command[-1])
    paths: Paths = {}
    for path, count in Counter(tuple(order[start:stop]) for start, stop in pairwise(cuts)).items():
        add(paths, {tuple(listing[start + 4 * i] for start in path for i in range(blocks[start])): count})
    return paths


def add(total: Paths, paths: Paths, times: float = 1.0) -> None:
    for path, count in paths.items():
        total[path] = total.get(path, 0) + count * times


def cycles(paths: Paths, core: str) -> dict[tuple[str, ...], float]:
    """Those of each path that counts, in all its runs."""
    whole = sum(len(path) * count for path, count in paths.items())
    chosen = [path for path, count in paths.items() if len(path) * count >= NEGLIGIBLE * whole]
    rest = whole / sum(len(path) * paths[path] for path in chosen)
    source = "".join("\n".join(["# LLVM-MCA-BEGIN", *path, "# LLVM-MCA-END\n"]) for path in chosen)
    short, lacking = _simulate(source, core, WARM)
    if lacking:
        source = "".join(f"{_stand_in(line) if _form(line) in lacking else line}\n" for line in source.splitlines())
        short, _ = _simulate(source, core, WARM)
    long, _ = _simulate(source, core, WARM + TIMED)
    return {path: (b - a) / TIMED * paths[path] * rest for path, a, b in zip(chosen, short, long, strict=True)}


def _simulate(source: str, core: str, repeats: int) -> tuple[list[int], set[str]]:
    """The cycles of each path, and the forms of instructions that the core's model has no timing for."""
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={repeats}", "-all-views=0", "-summary-view"]
    command.append("-skip-unsupported-instructions=lack-sched")
    report = subprocess.run(command, input=source, capture_output=True, text=True)
    if report.returncode:
        raise SystemExit(report.stderr)
    lacking = {_form(line) for line in re.findall(r"note: instruction:(.*)", report.stderr)}
    return [int(count) for count in re.findall(r"Total Cycles: +(\d+)", report.stdout)], lacking


def _form(instruction: str) -> str:
    return re.sub(r"#-?\w+|\d+|\s", "", instruction)


def _stand_in(instruction: str) -> str:
    """Oryon's model lacks some: an indexed sdot is charged as a plain one, and any other as an addition."""
    if instruction.startswith("sdot"):
        return re.sub(r"4b\[\d\]", "16b", instruction)
    if registers := re.findall(r"\b[vqdsh](\d+)", instruction):
        return f"add v{registers[0]}.4s, v{registers[-1]}.4s, v{registers[-1]}.4s"
    return "add x16, x17, x17"


@cache
def _listing(program: Path) -> dict[int, str]:
    """Instructions by address, without their targets. llvm-mca would charge a call 100 cycles, so it is a branch."""
    command = [OBJDUMP, "-d", "--no-show-raw-insn", "--mattr=+all", str(program)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    text = re.sub(r"0x\w+ <.*>", ".", re.sub(r" *//.*", "", text))
    text = re.sub(r"\t(bl|blr|svc)\t.*", "\tb\t.", text)
    text = re.sub(r"(\tadrp?\t\w+), .*", r"\1, .", text)
    return {int(address, 16): line for address, line in re.findall(r"^ *(\w+): +\t(.*)", text, re.MULTILINE)}
