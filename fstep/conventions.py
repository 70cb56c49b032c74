"""The version of the rules by which a run reads its rows and loads its models. docs/formats.md lists them.

A run keeps the version that it began with, so that a later change of the rules never changes a stopped run.
"""

CONVENTIONS = 2
