"""Seeded damage to values and bytes, and a cap on what reading them may cost."""

import copy
import datetime
import re
import resource
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from fstep.errors import InputError

SECONDS, BYTES = 20, 2**30
ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        0.5,
        -100,
        2**31,
        2**64,
        10**400,
        -(10**400),
        1e308,
        1e-320,
        float("nan"),
        float("inf"),
    ),
    *("", " ", "\n", "0", "null", "true", "[]", "{}", "[", '{"a":', "[[1]]", "[{}]", '"x"', "\x00", "\ud800", "\udcff"),
    *(
        "é\u202e😀",
        "{{ x }}",
        "<|im_end|>",
        "x" * 300,
        "~",
        "~nobody9/x",
        "a/b",
        "**x/[",
        "a.py:f",
        ":",
        ".",
        "..a",
        "%s",
    ),
    *([], {}, [[]], [None], [{}], [""], [1, 2], ["a", "b"], [["a", "b"]], {"": None}, {"type": "text"}, {"role": []}),
]
ODD_BYTES = [
    *(bytes([byte]) for byte in b"\x00\t\n\r \"'\\,;|:=#[]{}&*!%@`-.?>\x1f\x8b\xff"),
    *(
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\\u0000",
        b"\\ud800",
        b"1e999",
        b"NaN",
        b"9" * 5000,
        b"[" * 3000,
        b'{"a":' * 3000,
    ),
    *(b"&a ", b"*a ", b"<<: ", b"!!int ", b"!!bool ", b"!!binary ", b"!!set ", b"!!timestamp ", b"? ", b"---\n"),
    *(b"2026-13-45", b"2026-01-01", b"12:30:00", b"0x_", b".a" * 3000),
]
NOT_JSON = [b"bytes", datetime.date(2026, 1, 1), (1, 2), {1: 2}, {1, 2}, 1j, object]


def damaged_value(value, generator, names, odd=ODD_VALUES):
    """A copy with a few parts replaced, removed, renamed, wrapped or repeated."""
    root = [copy.deepcopy(value)]
    for _ in range(generator.randint(1, 2)):
        places = list(_places(root))
        parent, key = generator.choice(places)
        other, other_key = generator.choice(places)
        fresh = copy.deepcopy(other[other_key] if generator.random() < 0.2 else generator.choice(odd))
        action = generator.choice(["replace", "replace", "replace", "remove", "add", "rename", "wrap"])
        if action == "remove" and parent is not root:
            del parent[key]
        elif action in ("add", "rename") and isinstance(parent, dict):
            parent[generator.choice(names)] = parent.pop(key) if action == "rename" else fresh
        elif action == "add":
            parent.append(copy.deepcopy(parent[key]))
        else:
            parent[key] = [parent[key]] if action == "wrap" else fresh
    return root[0]


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])


def damaged_bytes(content, generator):
    for _ in range(generator.randint(1, 3)):
        marks = [found.end() for found in re.finditer(rb"[:=,\n] ?", content)]
        at = generator.choice(marks) if marks and generator.random() < 0.4 else generator.randint(0, len(content))
        start, rest, length = content[:at], content[at:], generator.randint(1, 12)
        content = generator.choice(
            [
                start + generator.choice(ODD_BYTES) + rest,
                start + generator.choice(ODD_BYTES) + rest[length:],
                start + generator.randbytes(1) + rest[1:],
                start + rest[length:],
                start + rest[:length] + rest,
                generator.choice([start, rest]),
            ]
        )
    return content


@contextmanager
def read_or_refused(case):
    """The block ends, within the caps, in success or in an InputError."""
    with within_caps(case):
        try:
            yield
        except InputError as error:
            if isinstance(error.__context__, MemoryError):
                raise


@contextmanager
def within_caps(case):
    """The block succeeds, within the caps on CPU time and new memory."""

    def too_slow(*_):
        raise SystemExit(f"over {SECONDS} s of CPU")  # no `except Exception` can take this for bad input

    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, too_slow)
    with suppress(OSError):  # only Linux says how much is in use
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    except (Exception, SystemExit) as error:
        raise AssertionError(f"{error!r:.200} on {case!r:.2000}") from error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
