"""Where fstep keeps what it can make again: prepared rows, and the timing of kernels."""

import os
from pathlib import Path


def cache_home() -> Path:
    home = os.environ.get("FSTEP_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fstep"
    return Path(home).expanduser()
