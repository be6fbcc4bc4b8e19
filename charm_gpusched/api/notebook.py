"""What a pool shows in a Jupyter notebook."""

import sys


def is_active() -> bool:
    """Whether this process is a notebook's kernel."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return hasattr(get_ipython and get_ipython(), "kernel")
