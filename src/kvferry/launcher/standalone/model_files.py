"""How a gateway learns of the model from an instance. No code ever travels, and no weights."""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from blake3 import blake3

from kvferry.engines.plan import Plan
from kvferry.engines.settings import EngineSettings
from kvferry.models.model import Model
from kvferry.models.pooling import Pooling
from kvferry.models.settings import ModelSettings
from kvferry.protocol.control import ReadModelFile
from kvferry.protocol.errors import CallError, CommandError
from kvferry.protocol.types import Pool
from kvferry.rpc.control_channel import ControlChannel

_PATTERNS = (
    *("*config.json", "*token*", "vocab*", "merges.txt", "tekken.json", "*.model"),
    *("chat_template*", "additional_chat_templates/*"),
)
_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken")
_PIECE_BYTES = 1 << 20


class ModelDescription(msgspec.Struct, frozen=True):
    fingerprint: str
    served_names: tuple[str, ...]
    settings: ModelSettings
    """With the chat template's text, if one was given."""
    config: dict[str, Any]
    generation_config: dict[str, Any]
    vocab_size: int
    max_model_len: int
    default_max_tokens: int | None
    pooling: Pooling | None
    files: dict[str, str]
    """The digest of each of the tokenizer's files."""

    @property
    def pool(self) -> Pool:
        return Pool(self.served_names[0], self.fingerprint)

    def plan(self, folder: str) -> Plan:
        model = Model(self.settings.model, folder, False, self.config, self.generation_config)
        limits = self.vocab_size, self.max_model_len, self.default_max_tokens
        return Plan(model, EngineSettings(), [], *limits, pooling=self.pooling)


class ModelFiles:
    """An instance's side."""

    def __init__(
        self, plan: Plan, fingerprint: str, names: tuple[str, ...], settings: ModelSettings
    ) -> None:
        assert plan.vocabulary
        folder, model = Path(plan.vocabulary.folder), plan.model
        found = (path for pattern in _PATTERNS for path in folder.glob(pattern))
        self._paths: dict[str, Path] = {}
        files = {}
        for path in (path for path in found if path.suffix in _SUFFIXES and path.is_file()):
            files[path.relative_to(folder).as_posix()] = digest = _digest(path.read_bytes())
            self._paths[digest] = path
        settings = replace(settings, revision=None, tokenizer=None, trust_remote_code=False)
        self.description = ModelDescription(
            *(fingerprint, names, settings, model.config, model.generation_config),
            *(plan.vocab_size, plan.max_model_len, plan.default_max_tokens, plan.pooling),
            files,
        )

    def read(self, call: ReadModelFile) -> bytes:
        if not (path := self._paths.get(call.digest)):
            raise CallError(404, "The instance has other files than the one that described them.")
        with path.open("rb") as file:
            file.seek(call.offset)
            return file.read(_PIECE_BYTES)


async def fetch_files(channel: ControlChannel, description: ModelDescription, folder: Path) -> None:
    """Raises `CallError` if the instances can't give them just now."""
    pool = description.pool
    for name, digest in description.files.items():
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or path.suffix not in _SUFFIXES:
            raise CommandError(f"An instance offers {name!r}, which is no file of a tokenizer.")
        content = bytearray()
        while piece := await channel.call_leader(ReadModelFile(pool, digest, len(content))):
            content += piece
        if _digest(content) != digest:
            raise CallError(409, f"{name} has changed on an instance since that started.")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _digest(content: bytes | bytearray) -> str:
    return blake3(content).hexdigest()
