"""CPU kernels with a deliberate fault, as a bad compiler would give them. A child process can import these."""

from dataclasses import dataclass, fields, replace

from mobile_llm.device import cpu as processor
from mobile_llm.kernels import cpu


@dataclass(frozen=True, kw_only=True)
class Faulty(cpu.CPUConfig):
    faults: tuple = ()  # (a part of a kernel's name, the C that follows the kernel's work)

    def program(self, kernels):
        return super().program({self._spoilt(kernel): types for kernel, types in kernels.items()})

    def _spoilt(self, kernel):
        """A kernel's entry point is the last function in its text."""
        after = "".join(code for part, code in self.faults if part in kernel.name)
        body, _, rest = kernel.text.rpartition("}")
        return replace(kernel, text=f"{body}{after}\n}}{rest}")


def faulty(**faults):
    sound = cpu.configs(processor.features())[0]
    return Faulty(**{field.name: getattr(sound, field.name) for field in fields(sound)}, faults=tuple(faults.items()))
