"""Importing this installs the simulated device. It is for the fork server, which can only import."""

from tests import simulator

simulator.install()
