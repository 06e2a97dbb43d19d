"""How a gateway learns of a model from an instance. No code ever travels, and no weights."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from blake3 import blake3

from kvferry.config.files import user_path
from kvferry.engines.plan import Plan
from kvferry.engines.settings import EngineSettings
from kvferry.launcher.standalone.settings import TokenizerSourceSettings
from kvferry.models.model import Model, find_model
from kvferry.models.pooling import Pooling
from kvferry.models.settings import ModelSettings
from kvferry.protocol.control import ReadModelFile
from kvferry.protocol.errors import CallError, CommandError, UsageError
from kvferry.protocol.types import Pool
from kvferry.rpc.control_channel import ControlChannel

log = logging.getLogger(__name__)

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
    code: dict[str, str]
    """And of each Python file beside them."""

    @property
    def pool(self) -> Pool:
        return Pool(self.served_names[0], self.fingerprint)

    def plan(self, folder: str) -> Plan:
        model = Model(self.settings.model, folder, False, self.config, self.generation_config)
        limits = self.vocab_size, self.max_model_len, self.default_max_tokens
        return Plan(model, EngineSettings(), [], *limits, pooling=self.pooling)

    def matches(self, folder: Path) -> bool:
        has_code = self.code.items() <= _digests(_code(folder)).items()
        return has_code and self.files == _digests(_tokenizer_files(folder))


class ModelFiles:
    """An instance's side. It keeps what it read, as the folder may get the next version's files."""

    def __init__(
        self, plan: Plan, fingerprint: str, names: tuple[str, ...], settings: ModelSettings
    ) -> None:
        assert plan.vocabulary
        folder, model = Path(plan.vocabulary.folder), plan.model
        files = _tokenizer_files(folder)
        digests = _digests(files)
        self._contents = {digest: files[name] for name, digest in digests.items()}
        settings = replace(settings, revision=None, tokenizer=None, trust_remote_code=False)
        self.description = ModelDescription(
            *(fingerprint, names, settings, model.config, model.generation_config),
            *(plan.vocab_size, plan.max_model_len, plan.default_max_tokens, plan.pooling),
            *(digests, _digests(_code(folder))),
        )

    def read(self, call: ReadModelFile) -> bytes:
        if (content := self._contents.get(call.digest)) is None:
            raise CallError(404, "The instance has other files than the one that described them.")
        return content[call.offset : call.offset + _PIECE_BYTES]


def find_source(name: str, settings: TokenizerSourceSettings) -> Path:
    """It is looked up afresh each time, since a name on the hub may have moved on."""
    revision = None if user_path(name).is_dir() else settings.revision
    return Path(find_model(name, revision, with_code=settings.trust_remote_code).folder)


def find_files(description: ModelDescription, settings: TokenizerSourceSettings) -> Path | None:
    """The first of the gateway's own sources that has exactly the instance's files."""
    for name in settings.model:
        try:
            if description.matches(folder := find_source(name, settings)):
                return folder
        except (UsageError, OSError) as error:
            log.warning("Can't read %s. %s", name, error)
    return None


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
        if blake3(content).hexdigest() != digest:
            raise CommandError(f"An instance's {name} doesn't have the digest that it gave.")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    found = {path for pattern in _PATTERNS for path in folder.glob(pattern)}
    return _read(folder, (path for path in found if path.suffix in _SUFFIXES))


def _code(folder: Path) -> dict[str, bytes]:
    return _read(folder, folder.glob("*.py"))


def _read(folder: Path, paths: Iterable[Path]) -> dict[str, bytes]:
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if p.is_file()}


def _digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: blake3(content).hexdigest() for name, content in files.items()}
