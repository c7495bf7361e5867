"""What a 64-bit ELF shared library asks the dynamic linker for."""

import struct
from pathlib import Path
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
DYNAMIC, DYNSYM, VERNEED, VERSYM = 6, 11, 0x6FFFFFFE, 0x6FFFFFFF  # section types
NEEDED = 1  # a tag in the dynamic section


class Imports(NamedTuple):
    libraries: list[str]  # sonames
    symbols: dict[str, str]  # each undefined symbol and its version, "" for none


def imports(path: Path) -> Imports:
    data = path.read_bytes()
    if not data.startswith(MAGIC):
        raise OSError(f"{path.name} is not a 64-bit ELF library")
    table, count = struct.unpack_from("<Q12xH", data, 0x28)
    # A section header gives a type, an offset, a size and the index of the section that holds its strings.
    headers = [struct.unpack_from("<4xI16xQQI", data, table + 64 * index) for index in range(count)]
    sections = {kind: data[offset : offset + size] for kind, offset, size, _ in headers}
    strings = next(headers[link][1] for kind, _, _, link in headers if kind == DYNSYM)

    def text(offset: int) -> str:
        return data[strings + offset : data.index(0, strings + offset)].decode()

    # The needed versions are a linked list of libraries, each with a linked list of versions.
    versions: dict[int, str] = {}
    needs, library_at = sections.get(VERNEED, b""), 0
    while needs:
        version_count, first, next_library = struct.unpack_from("<2xH4xII", needs, library_at)
        version_at = library_at + first
        for _ in range(version_count):
            number, name, next_version = struct.unpack_from("<6xHII", needs, version_at)
            versions[number] = text(name)
            version_at += next_version
        if not next_library:
            break
        library_at += next_library

    numbers = memoryview(sections.get(VERSYM, b"")).cast("H")
    symbols = {
        text(name): versions.get(numbers[index], "") if numbers else ""
        for index, (name, section) in enumerate(struct.iter_unpack("<I2xH16x", sections[DYNSYM]))
        if name and not section
    }
    return Imports([text(name) for tag, name in struct.iter_unpack("<qQ", sections[DYNAMIC]) if tag == NEEDED], symbols)
