"""Ways to spoil stored files, and to make writes fail."""

import contextlib
import copy
import hashlib
import resource

from hypothesis import strategies as st


def _flip(path, at):
    content = bytearray(path.read_bytes())
    content[at(content)] ^= 1
    path.write_bytes(content)


def _link(path):
    """To the same bytes, outside the folder."""
    path.symlink_to(path.rename(path.parent.parent / f"outside-{path.name}"))


SPOIL = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "emptied": lambda path: path.write_bytes(b""),
    "altered in the middle": lambda path: _flip(path, lambda content: len(content) // 2),
    "altered at the end": lambda path: _flip(path, lambda content: -2),
    "missing": lambda path: path.unlink(),
    "linked": _link,
}


def reseal(folder):
    """Make the checksums fit the files again."""
    files = sorted(path for path in folder.iterdir() if path.name != "SHA256SUMS")
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files]
    (folder / "SHA256SUMS").write_text("".join(lines))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def size_limit(size):
    """The kernel refuses this process any byte of a file beyond `size`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _places(tree, path=()):
    yield path, tree
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield from _places(value, (*path, key))


_ODD = [None, True, 0, 1, -1, 2**40, 2**70, 0.5, "", "x", "\0", "../x", [], [[]], [2**40, 2**40, 0], {}, {"dict": 1}]


@st.composite
def mutated(draw, tree):
    """A JSON tree with a few of its parts removed, or replaced by odd values or by other parts of it."""
    tree = copy.deepcopy(tree)
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(tree))[1:]
        (*keys, last), _ = draw(st.sampled_from(places))
        parent = tree
        for key in keys:
            parent = parent[key]
        if draw(st.integers(0, 4)):
            parent[last] = copy.deepcopy(draw(st.sampled_from(_ODD) | st.sampled_from([v for _, v in places])))
        else:
            del parent[last]
    return tree
