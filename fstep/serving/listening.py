"""What a server needs before it starts: its optional libraries, and a socket."""

import contextlib
import ipaddress
import socket
from importlib.util import find_spec

from fstep import extras
from fstep.errors import InputError


def require_web_server(purpose: str) -> None:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise InputError(extras.needs(purpose, "serve"))


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit that
    return listener
