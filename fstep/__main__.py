"""`python -m fstep` is the `fstep` command."""

import sys

from fstep.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
