"""Reading the tensors of a safetensors file where they lie, without torch.

safetensors would copy them with the GIL held, and gives numpy no bfloat16.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from kvferry.protocol.errors import blaming_input

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
"""The dtypes whose values can be read."""
_PIECE_VALUES = 1 << 20
"""So much of a large tensor is looked at at once, so that it takes little memory."""


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    def is_finite(self) -> bool:
        return all(math.isfinite(abs(piece).max()) for piece in self._pieces())

    def is_same(self, other: "StoredTensor") -> bool:
        """Either may have been rounded to 16 bits."""
        import numpy as np

        return self.shape == other.shape and all(
            np.allclose(ours, theirs, rtol=2**-7, atol=1e-7)
            for ours, theirs in zip(self._pieces(), other._pieces(), strict=True)
        )

    def _pieces(self) -> Iterator[Any]:
        """Its values, as arrays of float32."""
        import numpy as np  # slow to import, and most instances of sim and remote don't need it

        values = np.frombuffer(self.data, {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[self.dtype])
        for start in range(0, len(values), _PIECE_VALUES):
            piece = values[start : start + _PIECE_VALUES]
            yield (
                (piece.astype("u4") << 16).view("f4")
                if self.dtype == "BF16"
                else piece.astype("f4")
            )


def parse_tensors(file: memoryview) -> dict[str, StoredTensor]:
    start = 8 + int.from_bytes(file[:8], "little")
    if start > len(file):
        raise ValueError("The weights have no whole header. Is their file a Git LFS pointer?")
    header, tensors = msgspec.json.decode(file[8:start]), {}
    for name in sorted(header.keys() - {"__metadata__"}):
        dtype, shape, (first, end) = itemgetter("dtype", "shape", "data_offsets")(header[name])
        data = file[start + first : start + end]
        if dtype in FLOAT_BYTES and len(data) != math.prod(shape) * FLOAT_BYTES[dtype]:
            raise ValueError("The file of weights is cut short")
        tensors[name] = StoredTensor(dtype, tuple(shape), data)
    return tensors


def map_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Only the headers are read, until a tensor's values are used."""
    import numpy as np

    tensors: dict[str, StoredTensor] = {}
    for file in folder.glob("*.safetensors"):
        with blaming_input(f"Can't read {file}."):
            tensors |= parse_tensors(np.memmap(file, np.uint8, "r").data)
    return tensors
