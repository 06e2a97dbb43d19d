"""TLS 1.3 between processes that share the cluster's secret, with no certificate to distribute.

Each process derives the same key and certificate from the secret, presents that certificate, and
trusts no other.
"""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from kvferry.rpc.auth import Secret

_ALWAYS = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
"""The certificate is valid whatever a node's clock says."""


@lru_cache(16)  # Each takes 20 kB, and every new instance has a new route.
def cluster_context(secret: Secret, route: str, *, is_caller: bool) -> ssl.SSLContext:
    """Each route has its own key, since a route's name travels in the clear and may be altered."""
    key = Ed25519PrivateKey.from_private_bytes(secret.sign("tls", route.encode()))
    certificate = _self_signed(key).public_bytes(Encoding.PEM)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if is_caller else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if not is_caller:
        context.num_tickets = 0
    context.load_verify_locations(cadata=certificate.decode())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    with _in_a_pipe(certificate) as certificate_path, _in_a_pipe(private) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


def _self_signed(key: Ed25519PrivateKey) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvferry")])
    return x509.CertificateBuilder(name, name, key.public_key(), 1, *_ALWAYS).sign(key, None)


@contextmanager
def _in_a_pipe(data: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path, and this one must never be on a disk."""
    readable, writable = os.pipe()
    try:
        with os.fdopen(writable, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{readable}"
    finally:
        os.close(readable)
