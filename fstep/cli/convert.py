"""`fstep convert`: write an fstep config from another trainer's."""

from argparse import Namespace


def convert(arguments: Namespace) -> None:
    raise NotImplementedError
