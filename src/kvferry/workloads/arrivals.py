"""A request of a workload, and a prompt that stands for it."""

from dataclasses import dataclass
from hashlib import blake2b

HASH_BLOCK_TOKENS = 512

_FIRST_TOKEN = 1000
"""Past the special tokens of common vocabularies. The last is 5,095, which all of them have."""


@dataclass(frozen=True, slots=True)
class Arrival:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    hash_ids: tuple[int, ...] = ()
    """One for each block of the prompt. Equal ids mean equal blocks."""
    hash_block_tokens: int = HASH_BLOCK_TOKENS

    def prompt(self, number: int, salt: str = "") -> list[int]:
        """Tokens that share prefixes as `hash_ids` say, and otherwise only with this `number`."""
        tokens: list[int] = []
        size = min(self.hash_block_tokens, self.prompt_tokens) or 1
        for index in range(-(-self.prompt_tokens // size)):
            name = self.hash_ids[index] if index < len(self.hash_ids) else f"own {number}"
            digest = int.from_bytes(blake2b(f"{salt} {name}".encode(), digest_size=6).digest())
            word = [_FIRST_TOKEN + (digest >> shift) % 4096 for shift in (0, 12, 24, 36)]
            tokens += (word * (size // len(word) + 1))[:size]
        return tokens[: self.prompt_tokens]
