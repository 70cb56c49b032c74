"""What the summary says of a row that is trained. A plain string among a row's notes is a note."""


class Caution(str):
    """A warning: the row probably does not train as its author meant."""


class Unused(str):
    """The name of a key inside a row that nothing reads."""
