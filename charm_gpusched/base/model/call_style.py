"""The ways in which an item becomes the arguments of a call's function."""

from typing import Literal

CallStyle = Literal["item", "star", "apply", "pair"]
"""- "item": the item is the one argument, as for `map`.
- "star": the item holds the arguments, as for `starmap`.
- "apply": the item holds the arguments and the keywords, as for `apply`.
- "pair": the item holds a function and its one argument, as for charm.pool's `submit`.
"""
