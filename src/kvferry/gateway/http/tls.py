"""HTTPS on the port that clients use."""

import ssl
from pathlib import Path
from typing import NoReturn

from kvferry.config.files import user_path
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import UsageError


def tls_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    """No setting is ignored: one that would have no effect is refused."""
    if bool(settings.ssl_cert_reqs) != bool(settings.ssl_ca_certs):
        raise UsageError(
            "To check clients' certificates, give both --ssl-cert-reqs and --ssl-ca-certs."
        )
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs:
            raise UsageError("TLS needs the server's certificate. Name it with --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    certificate = _readable(settings.ssl_certfile, "--ssl-certfile")
    key = _readable(settings.ssl_keyfile, "--ssl-keyfile") if settings.ssl_keyfile else None
    try:
        context.load_cert_chain(certificate, key, _refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise UsageError("--ssl-keyfile isn't the key of --ssl-certfile.") from None
        raise UsageError(
            "--ssl-certfile must hold a certificate, and it or --ssl-keyfile the key, both as PEM. "
            f"({error.reason or error.strerror})"
        ) from None
    if settings.ssl_ca_certs:
        try:
            context.load_verify_locations(_readable(settings.ssl_ca_certs, "--ssl-ca-certs"))
        except ssl.SSLError:
            raise UsageError("--ssl-ca-certs must hold certificates, as PEM.") from None
    return context


def _readable(given: str, flag: str) -> Path:
    """OpenSSL wouldn't say which file it can't read."""
    try:
        with (path := user_path(given)).open("rb"):
            return path
    except OSError as error:
        raise UsageError(f"Can't read {flag} {given}: {error.strerror}.") from None


def _refuse_to_ask() -> NoReturn:
    raise UsageError(
        "The TLS key has a passphrase. Remove it with `openssl pkey -in KEY -out NEW`."
    )
