"""The cluster's secret. Both ends of a connection show that they have it, without sending it."""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kvferry.protocol.errors import PeerError

_NONCE_BYTES = 16
_PROOF_BYTES = 32


@dataclass(frozen=True)
class Secret:
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def sign(self, purpose: str, content: bytes) -> bytes:
        return hmac.digest(self.key, f"{purpose}:".encode() + content, "sha256")

    async def challenge(
        self,
        send: Callable[[bytes], Awaitable[None]],
        receive: Callable[[int], Awaitable[bytes]],
        *,
        is_caller: bool,
    ) -> None:
        """Raises `PeerError` if the peer lacks the secret. Such a caller gets no proof of ours."""
        await send(ours := secrets.token_bytes(_NONCE_BYTES))
        theirs = await receive(_NONCE_BYTES)
        proof = self.sign(f"caller={is_caller}", theirs + ours)
        expected = self.sign(f"caller={not is_caller}", ours + theirs)
        if is_caller:
            await send(proof)
        is_genuine = hmac.compare_digest(await receive(_PROOF_BYTES), expected)
        if not is_caller:
            await send(proof if is_genuine else bytes(_PROOF_BYTES))
        if not is_genuine:
            raise PeerError("The peer doesn't have this cluster's secret (--cluster-secret-file).")
