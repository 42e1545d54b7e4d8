"""`python -m odin`: the same as the `odin` command."""

import sys

from odin.cli import main

if __name__ == "__main__":
    sys.exit(main())
