"""Reads from a 64-bit ELF library where it keeps things that the dynamic linker does not tell."""

import mmap
import re
import struct
from collections.abc import Collection
from typing import NamedTuple

_SECTION = struct.Struct("<4xI16xQQI20x")
"""A section's kind, offset and size, and the number of the section that it refers to."""
_SYMBOL = struct.Struct("<I4xQ8x")
"""Where a symbol's name is, and its value."""
_RELOCATION = struct.Struct("<Q4xI8x")
"""The place that the linker fills in, and the number of its symbol."""
_SHT_SYMTAB, _SHT_RELA, _SHT_DYNSYM = 2, 4, 11


class ElfOffsets(NamedTuple):
    """Offsets from the library's start in memory, by name. What it lacks is left out."""

    symbols: dict[str, int]
    """Its variables, and unless the library is stripped, the unexported ones too."""
    slots: dict[str, int]
    """The pointers through which it calls functions, its own exported ones too."""


def read_offsets(path: str, names: Collection[str]) -> ElfOffsets:
    found = ElfOffsets({}, {})
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
        at, count = struct.unpack_from("<Q12xH", elf, 0x28)
        sections = list(_SECTION.iter_unpack(elf[at : at + count * _SECTION.size]))

        def content(section: int) -> bytes:
            _, offset, size, _ = sections[section]
            return elf[offset : offset + size]

        def look_up(table: int) -> list[tuple[str, int, int]]:
            """Return the name, number and value of each wanted symbol in a table."""
            text = content(sections[table][3])
            # The linker may store a name as the end of a longer one.
            wanted = {
                match.start(): name
                for name in names
                for match in re.finditer(f"{name}\0".encode(), text)
            }
            symbols = enumerate(_SYMBOL.iter_unpack(content(table)))
            return [(wanted[at], number, value) for number, (at, value) in symbols if at in wanted]

        for section, (kind, _, _, link) in enumerate(sections):
            if kind in (_SHT_SYMTAB, _SHT_DYNSYM):
                found.symbols.update((name, value) for name, _, value in look_up(section))
            elif kind == _SHT_RELA:
                places = {symbol: at for at, symbol in _RELOCATION.iter_unpack(content(section))}
                found.slots.update((name, places[n]) for name, n, _ in look_up(link) if n in places)
    return found
