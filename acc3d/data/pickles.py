"""A reader for Era3D's camera files that executes no code.

Each is a dictionary that `numpy.save` pickled. The restricted unpickler imports nothing and calls nothing that the file
names: NumPy's constructors become inert records, from which only arrays of primitive dtypes are built.
"""

import pickle
import pickletools
import re
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from acc3d.errors import Acc3DError

MAX_FILE_BYTES = 1 << 16  # a camera file has about 1,000
ALLOWED_GLOBAL_PATTERN = re.compile(r"numpy\.(ndarray|dtype)|numpy\._?core\.multiarray\.(_reconstruct|scalar)")


@dataclass
class _DeferredCall:
    """A call that the pickle specifies but that is not executed, and the state that BUILD would set on its result."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __call__(self, *arguments: Any) -> "_DeferredCall":
        return _DeferredCall(self.name, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not ALLOWED_GLOBAL_PATTERN.fullmatch(f"{module}.{name}"):
            raise ValueError(f"it references the disallowed global {module}.{name}")
        return _DeferredCall(name)


def read_dictionary(path: Path) -> dict[str, Any]:
    """Return the pickled dictionary in the `.npy` file at `path`."""
    try:
        with path.open("rb") as file:
            stream = BytesIO(file.read(MAX_FILE_BYTES))
        npy.read_magic(stream)
        npy.read_array_header_1_0(stream)
        payload = stream.read()
        _check_allocation_sizes(payload)
        (dictionary,) = _RestrictedUnpickler(BytesIO(payload)).load().state[-1]
        return {key: _decode_value(item) for key, item in dictionary.items()}
    except OSError as error:
        raise Acc3DError(f"{path} cannot be read: {error.strerror}") from None
    except Exception as error:  # a corrupt file can raise any exception in the parser
        raise Acc3DError(f"{path} is not a dictionary of plain values and arrays: {error}") from None


def _check_allocation_sizes(payload: bytes) -> None:
    """Raise `ValueError` if a length or a memo index exceeds `payload`. The unpickler would allocate that much."""
    for opcode, argument, _ in pickletools.genops(payload):  # it raises on a length past the end
        if opcode.name.endswith("PUT") and int(argument or 0) > len(payload):
            raise ValueError(f"its memo index {argument} is out of range")


def _decode_value(item: Any) -> Any:
    if not isinstance(item, _DeferredCall):
        return item
    if item.name == "scalar":
        return _decode_array(*item.arguments).item()
    _, shape, dtype, is_fortran_order, data = item.state
    return _decode_array(dtype, data).reshape(shape, order="F" if is_fortran_order else "C")


def _decode_array(dtype: _DeferredCall, data: bytes) -> np.ndarray:
    type_string = dtype.state[1] + dtype.arguments[0]
    if not re.fullmatch(r"[<>|=][biufU]\d{1,3}", type_string):
        raise ValueError(f"it contains an array of the unsupported dtype {type_string}")
    return np.frombuffer(data, type_string)
