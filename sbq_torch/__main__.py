"""`python -m sbq_torch` is `sbq`."""

import sys

from .cli import main

sys.exit(main())
