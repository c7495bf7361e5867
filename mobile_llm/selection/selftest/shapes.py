"""What makes one launch of a kernel differ from another, for a check."""

from mobile_llm.compiler.program import Buffer, Extent, Launch


def reads_weights(launch: Launch) -> bool:
    return any(isinstance(argument, Buffer) and argument.role == "weights" for argument in launch.arguments)


def shape_of(launch: Launch) -> tuple[int, ...]:
    """Its groups, and a matrix's sizes. The numbers that other kernels take follow the context."""
    sizes = launch.arguments if reads_weights(launch) else []
    return *launch.groups(Extent(1)), *(size for size in sizes if isinstance(size, int))
