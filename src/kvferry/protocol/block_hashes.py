"""A block hash names a block by its tokens and its prefix, the same way in every process."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b

import msgspec

BlockHash = bytes

_HASH_BYTES = 24


def fingerprint(*facts: object) -> str:
    """Digest everything that decides a block's bytes. Peers exchange blocks only if it matches."""
    return blake2b(msgspec.json.encode(facts), digest_size=16).hexdigest()


def root_hash(model_fingerprint: str, *salts: str | None) -> BlockHash:
    """The parent of a sequence's first block. Sequences with different roots share no block."""
    facts = msgspec.json.encode((model_fingerprint, salts))
    return blake2b(facts, digest_size=_HASH_BYTES, person=b"root").digest()


def engine_root(root: BlockHash, layout: str) -> BlockHash:
    """Engines that lay the same KV out differently share no block."""
    return root_hash(layout, root.hex()) if layout else root


def hash_block(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    """The hash of a block, full or not, that holds `tokens` and follows the block `parent`."""
    packed = array("I", tokens).tobytes()
    return blake2b(parent + packed, digest_size=_HASH_BYTES).digest()


def group_hash(block_hash: BlockHash, group: int, part: int) -> BlockHash:
    """The hash of one block of the entry that a cache group has where `block_hash` ends."""
    place = struct.pack("<II", group, part)
    return blake2b(block_hash + place, digest_size=_HASH_BYTES, person=b"group").digest()


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def is_checkpoint(blocks: int) -> bool:
    """Whether the scheduler is told of a prefix of this many blocks.

    Up to 16 it hears of all, and then of 8 in each doubling. So it knows a prefix's length to
    within an eighth, from a number of hashes that grows only with the logarithm.
    """
    return blocks % _checkpoint_spacing(blocks) == 0


def checkpoint_lengths(tokens: int, block_size: int) -> Iterator[int]:
    """The length of each prefix that is a checkpoint, and is shorter than `tokens`."""
    blocks = 1
    while blocks * block_size < tokens:
        yield blocks * block_size
        blocks += _checkpoint_spacing(blocks)


def _checkpoint_spacing(blocks: int) -> int:
    return 1 << max(0, blocks.bit_length() - 4)


class HashChain:
    """The block hashes of a growing list of tokens, each computed once and only when asked for."""

    def __init__(self, root: BlockHash, tokens: list[int], block_size: int) -> None:
        self._hashes = [root]
        self._tokens = tokens
        self._block_size = block_size

    def full(self, index: int) -> BlockHash:
        """The hash of the full block at `index`; the root at -1."""
        hashes, size = self._hashes, self._block_size
        while len(hashes) <= index + 1:
            end = len(hashes) * size
            hashes.append(hash_block(hashes[-1], self._tokens[end - size : end]))
        return hashes[index + 1]

    def first(self, count: int) -> list[BlockHash]:
        self.full(count - 1)
        return self._hashes[1 : count + 1]

    def prefix_checkpoints(self) -> list[tuple[BlockHash, int]]:
        """The hashes that the scheduler is told of, each with the length of its prefix."""
        size = self._block_size
        lengths = checkpoint_lengths(len(self._tokens), size)
        return [(self.full(length // size - 1), length) for length in lengths]

    def ending_at(self, length: int) -> BlockHash:
        """The hash of the last block of the first `length` tokens, which may be partly filled."""
        whole, rest = divmod(length, self._block_size)
        last_full = self.full(whole - 1)
        return hash_block(last_full, self._tokens[length - rest : length]) if rest else last_full
