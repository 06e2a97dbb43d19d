"""A block's format in a store: a checksum of the rest, a version, the block's hash, its bytes."""

from blake3 import blake3

from kvferry.kv.blocks import copy_blocks
from kvferry.kv.store.backend import Value
from kvferry.protocol.block_hashes import BlockHash

PREFIX = "kvferry:"

_VERSION = 1
_CHECKSUM_BYTES = 16


def name_of(block_hash: BlockHash, block_bytes: int) -> str:
    return f"{PREFIX}{_VERSION}:{block_hash.hex()}:{_size(block_hash, block_bytes)}"


def size_of(name: str) -> int:
    return int(name.rpartition(":")[2])


def copy_out(block_hash: BlockHash, block: memoryview) -> bytearray:
    """Copies a block into a new value, whose header `seal` then fills in."""
    value = bytearray(_size(block_hash, len(block)))
    copy_blocks([(block, memoryview(value)[-len(block) :])])
    return value


def seal(block_hash: BlockHash, value: bytearray) -> None:
    label = _label(block_hash)
    value[_CHECKSUM_BYTES : _CHECKSUM_BYTES + len(label)] = label
    value[:_CHECKSUM_BYTES] = _checksum(value)


def unseal(block_hash: BlockHash, value: Value, block_bytes: int) -> memoryview | None:
    """Returns the block, unless the value is corrupt, or has another hash or version."""
    view, label = memoryview(value), _label(block_hash)
    is_right = (
        len(view) == _size(block_hash, block_bytes)
        and view[_CHECKSUM_BYTES : _CHECKSUM_BYTES + len(label)] == label
        and view[:_CHECKSUM_BYTES] == _checksum(view)
    )
    return view[-block_bytes:] if is_right else None


def _label(block_hash: BlockHash) -> bytes:
    return _VERSION.to_bytes(8) + block_hash


def _size(block_hash: BlockHash, block_bytes: int) -> int:
    return _CHECKSUM_BYTES + len(_label(block_hash)) + block_bytes


def _checksum(value: Value) -> bytes:
    return blake3(memoryview(value)[_CHECKSUM_BYTES:]).digest(_CHECKSUM_BYTES)
