"""Finding a model's files, and reading the small ones."""

import glob
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from blake3 import blake3

from kvferry.config.files import read_text, user_path
from kvferry.protocol.errors import UsageError, blaming_input

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_LONGEST_CONTEXT = 1 << 21
_POSITIONS_FROM_2 = (
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta"),
    *("roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)
_WEIGHT_PATTERNS = {
    "model.safetensors": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model*.bin",
}
"""For each format, best first: the name of a whole checkpoint, and of shards without an index."""


class ModuleEntry(msgspec.Struct, frozen=True):
    """A step of a sentence-transformers model, as modules.json lists it."""

    type: str
    path: str = ""
    """The subfolder with its config, and its weights if it has any."""


@dataclass(frozen=True)
class Model:
    name: str
    folder: str
    on_hub: bool
    config: dict[str, Any]
    generation_config: dict[str, Any]
    has_code: bool = False
    """Whether the operator trusts the code that comes with it."""

    @property
    def vocab_size(self) -> int | None:
        return self._size("vocab_size")

    @property
    def hidden_size(self) -> int | None:
        return next(
            filter(None, map(self._size, ("hidden_size", "dim", "d_model", "n_embd"))), None
        )

    @property
    def positions(self) -> int | None:
        count = self._size("max_position_embeddings") or self._size("n_positions")
        is_offset = self.config.get("model_type") in _POSITIONS_FROM_2
        return count - 2 * is_offset if count and count > 0 else None

    @property
    def max_length(self) -> int:
        """An upper bound on the context, for engines that learn the real limit when they load."""
        is_scaled = self.config.get("rope_scaling") or self.config.get("rope_parameters")
        return _LONGEST_CONTEXT if is_scaled else self.positions or _LONGEST_CONTEXT

    def modules(self) -> list[ModuleEntry]:
        return _read_modules(Path(self.folder))

    def on_this_node(self) -> "Model":
        """Find this model on another node: the same commit, or a folder at the same path."""
        if self.on_hub:
            here = find_model(self.name, Path(self.folder).name, with_code=self.has_code)
            return replace(self, folder=here.folder)
        if not Path(self.folder).is_dir():
            raise UsageError(f"This node has no folder {self.folder}. Put it on every node.")
        return self

    def fetch_weights(self) -> None:
        if not self._weight_files(download=self.on_hub):
            patterns = " or ".join(_WEIGHT_PATTERNS.values())
            raise UsageError(f"{self.name} has no weights: no {patterns}, and no index of others.")
        self.module_weights(download=self.on_hub)

    def module_weights(self, *, download: bool = False) -> dict[str, Path]:
        """The file of each Dense module, by its subfolder."""
        folder, found = Path(self.folder), {}
        for path in (one.path for one in self.modules() if one.type.endswith(".Dense")):
            for name in (f"{path}/{whole}" for whole in _WEIGHT_PATTERNS):
                if download:
                    _download(self.name, folder.name, [glob.escape(name)], nested=True)
                if (folder / name).is_file():
                    found[path] = folder / name
                    break
            else:
                raise UsageError(f"{self.name} has no weights in {path}. Get the whole model.")
        return found

    def weights_digest(self) -> str:
        digest = blake3(max_threads=blake3.AUTO)
        for file in (*self._weight_files(), *self.module_weights().values()):
            if self.on_hub and file.is_symlink():
                digest.update(file.readlink().name.encode())  # The hub names a file by its hash.
            else:
                digest.update_mmap(file)
        return digest.hexdigest()

    def _size(self, name: str) -> int | None:
        size = (self.config | self.config.get("text_config", {})).get(name)
        return size if isinstance(size, int) else None

    def _weight_files(self, *, download: bool = False) -> list[Path]:
        folder = Path(self.folder)
        for whole, pattern in _WEIGHT_PATTERNS.items():
            index = folder / f"{whole}.index.json"
            names = _indexed_names(index)
            if download:
                log.info("Fetching the weights of %s", self.name)
                patterns = [whole, *map(glob.escape, names)] if names else [pattern]
                _download(self.name, folder.name, patterns, nested=bool(names))
            missing = [name for name in names if not (folder / name).is_file()]
            # transformers prefers a whole checkpoint, so an index beside one may be stale.
            if (folder / whole).is_file() or not names:
                indexed = {folder / name for name in set(names) - set(missing)}
                if files := sorted({*folder.glob(pattern), *indexed}):
                    return files
            elif missing:
                more = f" and {len(missing) - 1} more" if missing[1:] else ""
                raise UsageError(
                    f"{self.name} lacks {missing[0]}{more}, which its {index.name} names. "
                    "Get the whole checkpoint."
                )
            else:
                return [folder / name for name in names]
        return []


@dataclass(frozen=True)
class Vocabulary:
    size: int
    folder: str
    """Where the tokenizer's files are, which may not be with the model's."""
    eos_token_id: int | None = None
    source: Model | None = None

    @property
    def file(self) -> Path:
        """The whole tokenizer, for libraries other than transformers. Old models lack it."""
        return Path(self.folder, "tokenizer.json")


def find_model(name: str, revision: str | None = None, *, with_code: bool = False) -> Model:
    """Get everything but the weights, so that a model can be refused before they are fetched."""
    folder = user_path(name)
    on_hub = not folder.is_dir()
    if on_hub:
        if folder.exists() or name.startswith((".", "/", "~")):
            raise UsageError(f"{name} isn't a folder. Give a model's folder or Hugging Face name.")
        log.info("Looking up %s", name)
        folder = _download(name, revision, _SMALL_FILES + ["*.py"] * with_code)
        if paths := [glob.escape(one.path) for one in _read_modules(folder) if one.path]:
            _download(name, folder.name, [f"{path}/config.json" for path in paths], nested=True)
    elif revision:
        raise UsageError(f"--revision is for models on the hub, and {name} is a local folder.")
    config, generation = (
        read_config(folder / f) for f in ("config.json", "generation_config.json")
    )
    return Model(name, str(folder.absolute()), on_hub, config, generation, with_code)


def _download(
    name: str, revision: str | None, patterns: list[str], *, nested: bool = False
) -> Path:
    """Download the files that match, and return their folder.

    The hub's `*` matches slashes too, so subfolders are skipped unless `nested`. Chat templates
    are the exception, because a model may keep more of them in a subfolder.
    """
    import huggingface_hub  # slow to import, and instances don't need it
    from huggingface_hub.errors import EntryNotFoundError

    with blaming_input(
        f"Can't get {name} from Hugging Face, and no folder has that name. Check its spelling, "
        "--revision, the network, and HF_TOKEN if it is gated."
    ):
        # A mirror may announce a commit before it has the files. So take the commit that it serves.
        with suppress(EntryNotFoundError):  # A tokenizer's repository has no config.
            config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
            revision = Path(config).parent.name
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=None if nested else [f"*/{p}" for p in patterns if p != "*.jinja"],
        )
    return Path(folder)


def _indexed_names(index: Path) -> list[str]:
    """The files that a checkpoint's index names, sorted. Empty if there is no index."""
    if not index.exists():
        return []
    files = read_config(index).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{index} needs a weight_map from tensors' names to files' names.")
    return sorted({_inner_path(name, index) for name in set(names)})


def _read_modules(folder: Path) -> list[ModuleEntry]:
    if not (file := folder / "modules.json").exists():
        return []
    try:
        modules = msgspec.json.decode(read_text(file), type=list[ModuleEntry])
    except msgspec.DecodeError as error:
        raise UsageError(f"{file} isn't a list of modules: {error}.") from None
    return [ModuleEntry(one.type, one.path and _inner_path(one.path, file)) for one in modules]


def _inner_path(name: str, named_in: Path) -> str:
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise UsageError(f"{named_in} names {path}, which is outside the model's folder.")
    return str(path)


def read_config(path: Path) -> dict[str, Any]:
    """A JSON object without its nulls. Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} isn't valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return {key: value for key, value in content.items() if value is not None}
