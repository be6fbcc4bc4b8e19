"""Reads from a 64-bit ELF library where it keeps things that the dynamic linker does not tell."""

import array
import functools
import mmap
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

_SECTION = struct.Struct("<4xI16xQQI20x")
"""A section's kind, offset and size, and the number of the section that it refers to."""
_ENTRY_BYTES = 24
# The type and offset of a field of Elf64_Sym or Elf64_Rela, which both have that size.
_SYMBOL_NAME, _SYMBOL_VALUE = ("I", 0), ("Q", 8)
_RELOCATION_PLACE, _RELOCATION_SYMBOL = ("Q", 0), ("I", 12)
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
        def numbers(table: int) -> dict[str, int]:
            """Return the number of each wanted symbol in a table."""
            text, starts = content(sections[table][3]), _column(content(table), *_SYMBOL_NAME)
            return {
                name: starts.index(start)
                for name in names
                for start in _occurrences(text, f"{name}\0".encode())
                if start in starts  # Otherwise it is only the end of a longer name.
            }

        for section, (kind, _, _, link) in enumerate(sections):
            if kind in (_SHT_SYMTAB, _SHT_DYNSYM):
                values = _column(content(section), *_SYMBOL_VALUE)
                found.symbols.update((name, values[n]) for name, n in numbers(section).items())
            elif kind == _SHT_RELA:
                places = _column(content(section), *_RELOCATION_PLACE)
                symbols = _column(content(section), *_RELOCATION_SYMBOL)
                for name, number in numbers(link).items():
                    if number in symbols:
                        found.slots[name] = places[symbols.index(number)]
    return found


def _column(table: bytes, code: str, offset: int) -> list[int]:
    """Return one field of each of a table's entries."""
    words = array.array(code, table)
    return words[offset // words.itemsize :: _ENTRY_BYTES // words.itemsize].tolist()


def _occurrences(text: bytes, word: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(word, at + 1)) >= 0:
        yield at
