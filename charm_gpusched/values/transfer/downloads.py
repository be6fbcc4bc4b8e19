from .tcp import Unreachable as Unreachable
