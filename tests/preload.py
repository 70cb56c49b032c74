"""What a run imports, sooner or later. The fork server imports it once for all its children."""

import gc
import importlib

for name in (
    "bitsandbytes",
    "fstep.cli.train",
    "fstep.hf.adapters",
    "fstep.testing.tiny",
    "pytest",
    "tests.runs",
    "torch._dynamo",
):
    importlib.import_module(name)
gc.freeze()  # or each full collection would walk all of that, in half a second
gc.set_threshold(20_000)
