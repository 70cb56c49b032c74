"""`fstep train`, from a checkout: python scripts/train.py CONFIG [section.key=value ...] [--stop-after STEP]"""

import sys

from fstep.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
