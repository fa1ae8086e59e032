"""Arrays in .npy and .npz files, including those of dtypes that NumPy does not have.

NumPy saves a bfloat16 array as untyped bytes, so it is stored as a one-field record whose field is
named after the dtype.
"""

import io
import os
import zipfile
from collections.abc import Mapping

import numpy as np

from opreg.model.dtypes import get_dtype_name
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import OpregError
from opreg_codegen.saving import save_atomically


def load_arrays(path: str) -> dict[str, NDArray]:
    """Return the arrays of a .npz file by name, or that of a .npy file under the name ""."""
    with open(path, "rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            if ("" in arrays) != path.lower().endswith(".npy"):
                raise ValueError("its content does not match its suffix")
            return {name: _restore_dtype(array) for name, array in arrays.items()}
        except Exception as error:  # zipfile, each codec and the header parser have their own.
            raise OpregError(f"{path}: cannot read it as .npy or .npz: {error}") from None


def _restore_dtype(array: NDArray) -> NDArray:
    """Return `array` in native byte order, and a record as the dtype that its field names."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind != "V":
        return array
    if len(array.dtype.names or ()) != 1:
        raise ValueError(f"dtype {array.dtype} is unknown; save float32, or a one-field record")
    field, dtype = array.dtype[0], numpy_dtype(array.dtype)
    if field.kind not in "ui" or not field.itemsize == array.itemsize == dtype.itemsize:
        expected = [(get_dtype_name(dtype), f"u{dtype.itemsize}")]
        raise ValueError(f"the record must be {expected}, got {array.dtype}")
    return array.view(dtype)


def check_is_new(path: str) -> None:
    if not os.path.basename(path):
        raise OpregError(f"the output path must name a file, got {path!r}")
    if os.path.exists(path):
        raise OpregError(f"{path}: the file exists, and is not replaced")


def save_arrays(path: str, arrays: Mapping[str, NDArray]) -> None:
    """Write a new .npz file."""
    # np.savez takes the names as keywords, and an output may be called "file".
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.isbuiltin == 2:
                array = array.view([(get_dtype_name(array.dtype), f"u{array.itemsize}")])
            elif array.dtype.kind == "T":  # Variable-width strings would need pickle.
                array = np.array(array.tolist(), str).reshape(array.shape)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    check_is_new(path)  # It may have been created while the op ran.
    save_atomically({path: content.getvalue()})
