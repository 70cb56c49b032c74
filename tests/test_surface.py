from tests.surface import PINNED, pin, surface


def test_nothing_public_is_removed_or_changed():
    """A line of surface.txt is a promise to programs that were written against a release. Keep it."""
    assert sorted(set(PINNED.read_text().splitlines()) - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(set(surface()) - set(PINNED.read_text().splitlines())) == [], "If meant: python -m tests.surface"


def test_pinning_again_keeps_a_name_that_the_code_has_lost(tmp_path):
    (path := tmp_path / "surface.txt").write_text("fstep.lost\n")
    pin(path)
    assert set(path.read_text().splitlines()) == {"fstep.lost", *surface()}
