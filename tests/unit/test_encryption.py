"""Links and KV copies through a proxy that records or alters them."""

import asyncio
import random
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import msgspec
import pytest
import uvloop

from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.actions import Send
from kvferry.protocol.errors import PeerError
from kvferry.protocol.messages import VERSION, CallRequest, Closed, Hello
from kvferry.rpc.auth import Secret
from kvferry.rpc.encryption import records
from kvferry.rpc.encryption.tls import cluster_context
from kvferry.rpc.framing import frame
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.transport import Transport
from tests.harness.recording_proxy import RecordingProxy, flip_last_bit

SECRET = Secret(b"ours")
CALL = CallRequest(1, b"what a user has written")
BLOCK_BYTES = (1 << 20) + 5
BLOCKS = {
    f"the hash of block {n}".encode(): random.Random(n).randbytes(BLOCK_BYTES) for n in (0, 1)
}


class End:
    """Its links outlast the test's timeout, so silence never closes one."""

    def __init__(self, name, secret=SECRET):
        self.heard = asyncio.Queue()
        self.transport = Transport(
            Hello(VERSION, "", name), self, print, LinkSettings(9999), secret
        )

    def handle(self, sender, message, now):
        self.heard.put_nowait(message)
        return []


@pytest.fixture
def proxy():
    with RecordingProxy() as proxy:
        yield proxy


@asynccontextmanager
async def linked(proxy):
    near, far = End("near"), End("far")
    async with far.transport.listen("127.0.0.1") as address:
        near.transport.keep([proxy.in_front_of(address)])
        assert [(await end.heard.get()).name for end in (near, far)] == ["far", "near"]
        yield near, far
        near.transport.close()


@pytest.mark.parametrize("is_encrypted", [True, False], ids=["as it is", "with TLS taken out"])
def test_a_links_messages_are_not_on_the_wire(proxy, monkeypatch, is_encrypted):
    if not is_encrypted:
        monkeypatch.setattr(Transport, "_tls", lambda *_, **__: None)

    async def story():
        async with linked(proxy) as (near, far):
            near.transport.perform([Send("far", CALL)])
            far.transport.perform([Send("near", CALL)])
            assert await far.heard.get() == await near.heard.get() == CALL

    uvloop.run(story())
    assert proxy.recorded.count(CALL.call) == (0 if is_encrypted else 2)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_flipped_bit_closes_the_link_and_the_next_link_works(proxy, run):
    large = CallRequest(1, bytes(5000))

    async def story():
        async with linked(proxy) as (near, far):
            proxy.alter_request = lambda data: flip_last_bit(data) if len(data) > 4000 else data
            near.transport.perform([Send("far", large)])
            assert await far.heard.get() == await near.heard.get() == Closed()
            assert [(await end.heard.get()).name for end in (near, far)] == ["far", "near"]
            near.transport.perform([Send("far", CALL)])
            assert await far.heard.get() == CALL

    run(story())


def test_bytes_added_before_the_handshake_are_not_taken_for_the_peers(proxy):
    added = [frame(msgspec.msgpack.encode(Hello(VERSION, "", "someone else")))]
    proxy.alter_request = lambda data: data + added.pop() if added and len(data) >= 32 else data

    async def story():
        async with linked(proxy):
            assert not added

    uvloop.run(story())


def test_both_ends_name_the_flag_if_their_secrets_differ(caplog):
    async def story():
        far = End("far", Secret(b"theirs"))
        async with far.transport.listen("127.0.0.1") as address:
            with pytest.raises(PeerError, match="--cluster-secret-file"):
                await End("near").transport.dial(address)
        assert far.heard.empty()

    uvloop.run(story())
    assert "--cluster-secret-file" in caplog.text


def shake_hands(client, server):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends


def test_tls_is_version_1_3_with_certificates_that_suit_any_clock():
    for end in shake_hands(*(cluster_context(SECRET, "", is_caller=one) for one in (True, False))):
        years = [end.getpeercert()[limit].split()[-2] for limit in ("notBefore", "notAfter")]
        assert (end.version(), years) == ("TLSv1.3", ["1950", "9999"])


@pytest.mark.parametrize(("secret", "route"), [(Secret(b"theirs"), "a"), (SECRET, "b")])
def test_tls_itself_refuses_a_server_of_another_secret_or_route(secret, route):
    server = cluster_context(secret, route, is_caller=False)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(cluster_context(SECRET, "a", is_caller=True), server)


def test_tls_itself_refuses_a_caller_without_the_certificate():
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(ssl.SSLError, match="PEER_DID_NOT_RETURN_A_CERTIFICATE"):
        shake_hands(client, cluster_context(SECRET, "", is_caller=False))


def test_cryptography_is_imported_only_when_it_is_used():
    modules = "sys, kvferry.rpc.config, kvferry.kv.transfer.tcp"
    code = f"import {modules}; assert 'cryptography' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def copy_through(proxy, source_settings=None, reader_settings=None):
    @asynccontextmanager
    async def pin_blocks(hashes):
        yield [memoryview(BLOCKS[block_hash]) for block_hash in hashes]

    def end(changes):
        settings = TransferSettings("tcp", transfer_timeout_s=60, **changes or {})
        return KVTransfer(TransferContext("127.0.0.1", SECRET, settings, BLOCK_BYTES, pin_blocks))

    async def story():
        async with end(source_settings).listen() as source:
            blocks = end(reader_settings).fetch(proxy.in_front_of(source), list(BLOCKS))
            try:
                return [bytes(block) async for block in blocks]
            except OSError as error:
                return error

    return uvloop.run(story())


PLAIN = {"encrypt_kv_transfer": False}


@pytest.mark.parametrize("source", [{}, PLAIN], ids=["default", "plain"])
@pytest.mark.parametrize("reader", [{}, PLAIN], ids=["default", "plain"])
def test_a_copy_is_on_the_wire_only_if_both_ends_turn_encryption_off(proxy, source, reader):
    assert copy_through(proxy, source, reader) == list(BLOCKS.values())
    samples = [*BLOCKS, *(block[-32:] for block in BLOCKS.values())]
    assert {sample in proxy.recorded for sample in samples} == {source == reader == PLAIN}


def test_a_copy_with_a_flipped_bit_fails(proxy):
    proxy.alter_reply = lambda data: flip_last_bit(data) if len(data) > 4000 else data
    assert "altered" in str(copy_through(proxy))


@pytest.mark.parametrize("is_reader_plain", [True, False])
def test_an_altered_request_for_encryption_fails_the_copy_and_shows_nothing(proxy, is_reader_plain):
    yes, no = (frame(msgspec.msgpack.encode(value)) for value in (True, False))
    proxy.alter_request = proxy.alter_reply = lambda data: data.replace(yes, no)
    settings = ({}, PLAIN) if is_reader_plain else (PLAIN, {})
    assert isinstance(copy_through(proxy, *settings), OSError)
    assert not any(block[:32] in proxy.recorded for block in BLOCKS.values())


def test_equal_records_differ_across_changes_of_key_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(records, "_RECORDS_PER_KEY", 2)
    sender, receiver, sent = records.RecordCipher(b"a", b"b"), records.RecordCipher(b"b", b"a"), []

    async def keep(record):
        sent.append(bytes(record))

    async def receive(number):
        async def fill(record):
            record[:] = sent[number]

        await receiver.receive(into := memoryview(bytearray(4)), fill)
        return into

    async def story():
        for _ in range(6):
            await sender.send(memoryview(b"four"), keep)
        assert [await receive(number) for number in range(5)] == [b"four"] * 5
        with pytest.raises(ConnectionError, match="altered"):
            await receive(1)

    asyncio.run(story())
    assert len(set(sent)) == 6
