"""HTTPS, with certificates for both ends."""

import json
import ssl
import time
from http.client import HTTPResponse

import httpx
import pytest
import trustme

from kvferry.gateway.http.tls import tls_context
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import UsageError
from tests.harness.server import Server, kvferry, raw_post, wait_for


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    server = authority.issue_cert("127.0.0.1")
    blobs = {
        "ca": authority.cert_pem,
        "cert": server.cert_chain_pems[0],
        "key": server.private_key_pem,
        "client": authority.issue_cert("client").private_key_and_cert_chain_pem,
        "untrusted": trustme.CA().issue_cert("client").private_key_and_cert_chain_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in (*blobs, "absent")}


@pytest.mark.parametrize("gateways", [1, 2])
def test_only_a_client_with_a_certificate_is_served(pems, gateways):
    def context(certificate=None):
        made = ssl.create_default_context(cafile=pems["ca"])
        if certificate:
            made.load_cert_chain(pems[certificate])
        return made

    own = "--ssl-certfile", pems["cert"], "--ssl-keyfile", pems["key"], "--gateways", gateways
    clients = "--ssl-cert-reqs", 2, "--ssl-ca-certs", pems["ca"]
    with Server(
        "--engine", "sim", "--instances", 1, *own, *clients, verify=context("client")
    ) as server:
        assert server.url.startswith("https://")
        ask = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
        assert server.stream(**ask).finished().tokens == server.tokens(**ask)
        plain = server.url.replace("https", "http")
        for url, verify in (
            (server.url, context()),
            (server.url, context("untrusted")),
            (plain, True),
        ):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{url}/health", verify=verify)
        status = "status", "--url", server.url, "--cert", pems["client"]
        assert "CERTIFICATE_VERIFY_FAILED" in kvferry(*status).stderr
        assert kvferry(*status, "--cacert", pems["ca"]).returncode == 0


def test_a_slow_reader_outlasts_the_write_timeout_and_a_shutdown_but_a_stalled_one_doesnt(pems):
    def ask():
        body = {"prompt": " information" * 1300, "n": 128, "max_tokens": 1}
        client = context.wrap_socket(server.connect(), server_hostname="127.0.0.1")
        client.sendall(raw_post("/generate", body))  # Each choice repeats the prompt.
        (reply := HTTPResponse(client)).begin()
        return client, reply

    context = ssl.create_default_context(cafile=pems["ca"])
    own = "--ssl-certfile", pems["cert"], "--ssl-keyfile", pems["key"]
    limits = "--write-timeout-s", 3, "--shutdown-timeout-s", 200
    with Server("--engine", "sim", "--instances", 1, *own, *limits, verify=context) as server:
        (stalled, unread), (slow, reply) = ask(), ask()
        with stalled, unread, slow, reply:
            server.process.terminate()
            body = b""
            while part := reply.read(10_000):
                body += part
                time.sleep(0.04)
            assert len(json.loads(body)["text"]) == 128
            assert len(body) > 1_800_000
            wait_for(lambda: server.process.poll() == 0)


@pytest.mark.parametrize(
    ("files", "required", "named"),
    [
        ({"keyfile": "key"}, 0, "Name it with --ssl-certfile"),
        ({"certfile": "cert"}, 0, "--ssl-keyfile the key"),
        ({"certfile": "absent"}, 0, "Can't read --ssl-certfile"),
        ({"certfile": "cert", "keyfile": "absent"}, 0, "Can't read --ssl-keyfile"),
        ({"certfile": "cert", "keyfile": "client"}, 0, "isn't the key of"),
        ({"certfile": "client"}, 2, "both --ssl-cert-reqs and --ssl-ca-certs"),
        ({"certfile": "client", "ca_certs": "ca"}, 0, "both --ssl-cert-reqs and --ssl-ca-certs"),
        ({"certfile": "client", "ca_certs": "key"}, 2, "--ssl-ca-certs must hold"),
        ({"ca_certs": "ca"}, 2, "Name it with --ssl-certfile"),
    ],
)
def test_a_mistake_in_the_settings_is_named(pems, files, required, named):
    paths = {f"ssl_{setting}": pems[name] for setting, name in files.items()}
    with pytest.raises(UsageError, match=named):
        tls_context(GatewaySettings(ssl_cert_reqs=required, **paths))
