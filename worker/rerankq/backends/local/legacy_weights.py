"""Reads weights that were saved before PyTorch 1.6, which torch itself reads only by running their pickle.

Such a file is three pickles of header, the state dict's pickle, a pickled list of its storages' keys, and
then each storage's length and bytes.
"""

import collections
import pickle
from pathlib import Path
from typing import Any

import torch

MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
HEADER_PICKLES, LENGTH_BYTES = 3, 8
STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _LayoutUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. A tensor comes out as the tuple that describes its layout."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: (storage, offset, shape, strides)
        if module == "torch" and name in STORAGE_DTYPES:
            return name
        raise pickle.UnpicklingError(f"Unsupported GLOBAL {module}.{name}")

    def persistent_load(self, storage: Any) -> tuple[str, str]:
        _, kind, key, *_ = storage
        return kind, key


def is_legacy(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".bin" and MAGIC_NUMBER in file.read(32)


def read_legacy(path: Path) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        *_, layouts, keys = [_LayoutUnpickler(file).load() for _ in range(HEADER_PICKLES + 2)]
        dtypes = {key: STORAGE_DTYPES[kind] for (kind, key), *_ in layouts.values()}
        storages = {}
        for key in keys:
            size = int.from_bytes(file.read(LENGTH_BYTES), "little") * dtypes[key].itemsize
            if not 0 < size <= path.stat().st_size - file.tell():
                raise EOFError("a tensor is cut off")
            storages[key] = torch.frombuffer(bytearray(file.read(size)), dtype=dtypes[key])
    # as_strided refuses a layout that reaches outside its storage.
    return {
        name: storages[key].as_strided(shape, strides, offset)
        for name, ((_, key), offset, shape, strides) in layouts.items()
    }
