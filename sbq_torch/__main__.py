"""`python -m sbq_torch` is `sbq`."""

import sys

from .cli import main

if not sys.flags.safe_path:
    del sys.path[0]  # the working folder, which may be someone else's run, with a module named like one that we import
sys.exit(main())
