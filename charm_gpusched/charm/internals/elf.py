"""Reads from a 64-bit ELF library where it keeps things that the dynamic linker does not tell."""

import functools
import mmap
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

_SECTION = struct.Struct("<4xI16xQQI20x")
"""A section's kind, offset and size, and the number of the section that it refers to."""
_SYMBOL = struct.Struct("<I4xQ8x")
"""Where a symbol's name starts, and its offset."""
_RELOCATION = struct.Struct("<Q4xI8x")
"""The offset of a pointer, and the number of the symbol that it points to."""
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

        @functools.cache
        def wanted(table: int) -> dict[int, tuple[str, int]]:
            """Return the name and the offset of each wanted symbol in a table, by its number."""
            text = content(sections[table][3])
            starts = {at: name for name in names for at in _occurrences(text, f"{name}\0".encode())}
            symbols = enumerate(_SYMBOL.iter_unpack(content(table)))
            return {n: (starts[start], offset) for n, (start, offset) in symbols if start in starts}

        for section, (kind, _, _, link) in enumerate(sections):
            if kind in (_SHT_SYMTAB, _SHT_DYNSYM):
                found.symbols.update(wanted(section).values())
            elif kind == _SHT_RELA:
                symbols, pointers = wanted(link), _RELOCATION.iter_unpack(content(section))
                found.slots.update((symbols[n][0], at) for at, n in pointers if n in symbols)
    return found


def _occurrences(text: bytes, word: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(word, at + 1)) >= 0:
        yield at
