"""Where a role listens: the path of a Unix socket, or HOST:PORT.

Where one port serves several purposes, a route follows it: HOST:PORT/ROUTE.
"""

import ipaddress
import socket

LOOPBACK = "127.0.0.1"
WILDCARDS = ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.partition("/")[0].rpartition(":")
    return host.strip("[]"), int(port)


def route_of(address: str) -> str:
    return "" if is_path(address) else address.partition("/")[2]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_path(address: str) -> bool:
    return address.startswith("/")


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
