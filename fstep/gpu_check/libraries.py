"""What the fork server imports, once for all jobs. None of it may start CUDA, which a forked process could not use."""

import importlib
import sys
from typing import Any

# transformers imports torchao wherever it is installed, as it is with Unsloth, and that import starts CUDA.
_modules: dict[str, Any] = sys.modules
_modules["torchao"] = None

for _name in ("fstep.gpu_check.twins", "fstep.run.api"):
    importlib.import_module(_name)
