"""`python -m charm_gpusched` is the `charm-gpusched` command."""

import sys

if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # The working directory, whose `random.py` would replace the standard one.

from .cli.main import main

sys.exit(main())
