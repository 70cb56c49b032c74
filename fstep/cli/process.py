"""Settings of the whole process, which a command may change and an import may not."""

import ctypes
import gc
import importlib
import os
import platform
import sys
import warnings
from pathlib import Path

from fstep import lazy
from fstep.hf import internals
from fstep.run.console import labelled, say

# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Make the heap keep what is freed. Call it before importing torch, which reads the huge pages' setting once.

    glibc gives large blocks back to the kernel, and faulting them in again can cost a fifth of a CPU step. Only the
    largest blocks, such as logits, stay out of the heap: their holes get split, and it would grow with each chunk. Huge
    pages make their faults few.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if Path("/sys/kernel/mm/transparent_hugepage").exists() else "0")
    # transformers' loading threads would each grow a heap of their own, and leave the main one's free memory unused.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, 2**26):  # where logits take several chunks, each is larger
            mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc accepts before 2.35
        mallopt(_M_TRIM_THRESHOLD, -1)


def avoid_gpu_fragments() -> None:
    """Let torch's allocator grow its blocks. Ragged microbatches would otherwise leave holes that nothing fits."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def import_libraries() -> None:
    """Import torch and transformers with the garbage collector paused, and keep it away from what they made.

    Their objects last as long as the process. The collector would walk them all several times as they are made, in
    each full collection, and again at the exit. A model's modules are long-lived too, and each of its copies would
    set off a full collection, so those are made rarer.
    """
    if "torch" in sys.modules or not gc.isenabled():  # a program has called the command, and its heap is its own
        return
    with lazy.collector_paused():
        importlib.import_module("fstep.run.setup")
        gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 100)


def quieten_libraries() -> None:
    """Silence transformers and peft. fstep itself reports what matters of their loading."""
    if logging := internals.optional("transformers:logging"):
        logging.set_verbosity_error()
        logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module=r"peft\.")


def label_warnings() -> None:
    warnings.showwarning = lambda message, *_, **__: say(labelled("warning", str(message)))
