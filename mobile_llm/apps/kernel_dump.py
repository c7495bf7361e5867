"""The source that the compilers were given, for `doctor --dump-kernels`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mobile_llm.compiler.program import Program, kernels_of
from mobile_llm.errors import MobileLLMError
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.selection.targets import Target


def dump_kernels(programs: Mapping[Target, Program], folder: Path) -> None:
    """A folder for each config that was tried, and in it a file for each program."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for target, program in programs.items():
            own = folder / "-".join(re.findall(r"[\w-]+", target.config.label))
            own.mkdir(exist_ok=True)
            for name, text in _files(target, program):
                (own / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise MobileLLMError(
            f"The kernels cannot be written to {folder}: {error.strerror}.\nName another folder."
        ) from None


def _files(target: Target, program: Program) -> Iterator[tuple[str, str]]:
    """Beside a GPU's source, line for line, is the template that it came from."""
    config = target.config
    if not isinstance(config, GPUConfig):
        types = {launch.kernel: [type(argument) for argument in launch.arguments] for launch in program.launches}
        yield "program.cl", config.program(types)
        return
    yield "options.txt", f"{config.options}\n"
    for number, kernel in enumerate(kernels_of(program.launches)):
        yield f"{number:02}-{kernel.name}.cl", config.program(kernel)
        yield f"{number:02}-{kernel.name}.lines", "\n".join(kernel.origins) + "\n"
