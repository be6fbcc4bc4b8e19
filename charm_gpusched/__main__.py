"""`python -m charm_gpusched` is the `charm-gpusched` command."""

import sys

from .cli.main import main

sys.exit(main())
