"""Comparison of the lists of precompiled kernels, `*_binary.json`, with the OpDef."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from opreg.model.dtypes import find_dtype, get_dtype_name
from opreg.model.spec import OpSpec, Port
from opreg.support.errors import Location
from opreg.support.messages import join_words
from opreg_codegen.diff.difference import Difference
from opreg_codegen.diff.locations import locate_op_item
from opreg_codegen.ge.infershape.discovery import read_source


def compare_binary_config(spec: OpSpec, path: str) -> Iterator[Difference]:
    """Yield a finding for each port to which the file gives a dtype that the OpDef lacks."""
    text = read_source(path).decode("utf-8-sig", "replace")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        location = Location(path, getattr(error, "lineno", 0))
        message = f"not JSON: {getattr(error, 'msg', 'it is nested too deeply')}"
        yield Difference(spec.name, "binary_config", "", "", None, None, message, location, None)
        return
    if not isinstance(document, dict) or document.get("op_type") != spec.name:
        return
    chip = os.path.basename(os.path.dirname(path))
    for section in ("inputs", "outputs"):
        for port in getattr(spec, section):
            allowed = _get_allowed_dtypes(spec, port, chip)
            listed = _iter_listed_dtypes(document.get("op_list"), section, port.name)
            if extra := [
                word for word in dict.fromkeys(listed) if get_dtype_name(word) not in allowed
            ]:
                dtypes = list(map(get_dtype_name, extra))
                message = (
                    f"a kernel's {section[:-1]} {port.name} is {join_words(dtypes)}, "
                    f"which it does not take on {chip}"
                )
                location = Location(path, _find_line(text, port.name, extra[0]))
                yield Difference(
                    *(spec.name, "binary_config", section, port.name, dtypes, None, message),
                    *(location, locate_op_item(spec, section, port.name)),
                )


def _get_allowed_dtypes(spec: OpSpec, port: Port, chip: str) -> set[str]:
    rows = next((target.rows or spec.rows for target in spec.targets if target.name == chip), ())
    dtypes = {cell.dtype for row in rows for cell in row if cell.port == port.name}
    return dtypes or set(spec.dtypes_of(port))


def _iter_listed_dtypes(kernels: object, section: str, port_name: str) -> Iterator[str]:
    """Yield a port's dtypes. One with a `dtype_match_mode` stands for all dtypes of its size."""
    for kernel in _list_objects(kernels):
        for tensor in _list_objects(kernel.get(section)):
            dtype = str(tensor.get("dtype")).strip().lower()
            is_exact = "dtype_match_mode" not in tensor
            if tensor.get("name") == port_name and is_exact and find_dtype(dtype):
                yield dtype


def _list_objects(items: object) -> list[dict[str, Any]]:
    """Return the objects of a JSON array. The tensors of a dynamic port are nested once more."""
    groups = [x if isinstance(x, list) else [x] for x in items] if isinstance(items, list) else []
    return [item for group in groups for item in group if isinstance(item, dict)]


def _find_line(text: str, port_name: str, dtype: str) -> int:
    pattern = rf'"name"\s*:\s*"{re.escape(port_name)}"[^{{}}]*?"dtype"\s*:\s*"{re.escape(dtype)}"'
    match = re.search(pattern, text, re.IGNORECASE)
    return text.count("\n", 0, match.end()) + 1 if match else 0
