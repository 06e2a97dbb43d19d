"""Finds out which kind of server an upstream is, and which model it serves."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from kvferry.engines.http import Http, as_object
from kvferry.engines.remote.dialects import BladeLlm, Json, OpenAi, SgLang, Vllm
from kvferry.engines.remote.llama_cpp import LlamaCpp, LlamaCppSalts
from kvferry.engines.remote.ollama import Ollama, OllamaSalts
from kvferry.engines.remote.salts import SaltGuard
from kvferry.protocol.errors import RefusalError, UsageError

DIALECTS: Mapping[str, type[OpenAi]] = {
    "openai": OpenAi,
    "bladellm": BladeLlm,
    "vllm": Vllm,
    "sglang": SgLang,
    "llama.cpp": LlamaCpp,
    "ollama": Ollama,
}
SALT_GUARDS: Mapping[str, type[SaltGuard]] = {"llama.cpp": LlamaCppSalts, "ollama": OllamaSalts}
_KIND_BY_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}
_PEER_S = 2.0


async def list_models(http: Http) -> dict[str, Json]:
    with suppress(RefusalError):  # Not every server has the route.
        return _cards(await http.text("/v1/models"))
    return {}


def choose_card(url: str, cards: dict[str, Json], name: str, *, takes_any: bool) -> Json:
    if found := cards.get(name) or cards.get(f"{name}:latest"):
        return found
    if not cards or (len(cards) == 1 and takes_any):
        return next(iter(cards.values()), {})
    raise UsageError(
        f"{url} doesn't serve {name}. It has {', '.join(cards)}: name one with --upstream-model."
    )


async def find_kind(http: Http, card: Json, named: str) -> str:
    kind = _KIND_BY_OWNER.get(str(card.get("owned_by")), "openai") if named == "auto" else named
    if kind != "openai" or card.get("owned_by") in _KIND_BY_OWNER:
        return kind
    # Even if it was named openai, since Ollama's answers would then be wrong.
    with suppress(RefusalError):
        if "version" in as_object(await http.text("/api/version")):
            return "ollama"
    return kind


async def check_against_peers(
    url: str, own: str, model: str, peers: tuple[str, ...], authorization: str | None
) -> None:
    """If the upstream's only model isn't named MODEL, it must agree with most of its peers."""

    async def name_at(peer: str) -> str | None:
        http = Http("It", peer, authorization)
        try:
            cards = _cards(await http.optional("/v1/models", wait_s=_PEER_S))
        finally:
            await http.close()
        return model if model in cards else next(iter(cards)) if len(cards) == 1 else None

    if _stem(own) == _stem(model):
        return
    names = dict(zip(peers, await asyncio.gather(*map(name_at, peers)), strict=True))
    votes = Counter(_stem(name) for name in (own, *names.values()) if name)
    for peer, name in names.items():
        if name and _stem(name) != _stem(own) and votes[_stem(name)] >= votes[_stem(own)]:
            raise UsageError(
                f"{url} serves {own}, but {peer} serves {name}. If these are the same model, "
                "give it the same name on both."
            )


def _cards(page: str) -> dict[str, Json]:
    listed = as_object(page).get("data")
    cards = listed if isinstance(listed, list) else []
    return {str(card["id"]): card for card in cards if isinstance(card, dict) and "id" in card}


def _stem(name: str) -> str:
    """Servers name a model by its path, its file or its tag."""
    last = name.lower().rstrip("/").rpartition("/")[2]
    return last.removesuffix(":latest").removesuffix(".gguf")
