"""The keys of an op's caches.

Note [plan cache keys]
~~~~~~~~~~~~~~~~~~~~~~
A call that finds its key in the plan cache skips every check but those on tensor values. So two
calls may have equal keys only if the checker treats them alike. The generated op function builds
the key as one flat tuple, because nesting or naming its parts would dominate the cost of a call:

    scope, each keyword, (array type, dtype) of each input,  # selects the Binding
    shape of each input, values of each input that rules read  # the shape rule's arguments

`PlanKeyLayout` names the two halves. Python's own equality is too coarse for keywords: True, 1 and
1.0 are equal, as are 0.0 and -0.0, and NaN equals nothing. A keyword is therefore its own key only
if it has exactly the declared type and is no zero or NaN float; otherwise `make_exact_key` makes
one. A key that contains UNCACHEABLE is never stored.

Scopes are compared by identity, and those outside a trace are interned. Formats are not in the
key: a call with formatted inputs has no cached plan, and its binding is cached with the formats
appended. State that changes from call to call, such as `requires_grad` or autocast, is not in the
key either; a `CallHook` tests it on each call. Registering a kernel or backend clears the caches.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from opreg.model.index_map import IndexMap
from opreg.model.ir_types import Frozen
from opreg.model.signature import Signature
from opreg.model.tensor_type import TensorType

type CacheKey = tuple[object, ...]

UNCACHEABLE = object()
"""The key of a value that cannot be compared cheaply, such as an array."""

_EXACTLY_COMPARABLE_TYPES = {str, int, bool, bytes, type(None), type, IndexMap}


class PlanKeyLayout(NamedTuple):
    """The two halves of one op's plan keys; see Note [plan cache keys]."""

    binding: slice
    rule_arguments: slice

    @classmethod
    def from_signature(cls, signature: Signature) -> "PlanKeyLayout":
        boundary = 1 + len(signature.keywords) + 2 * len(signature.inputs)
        return cls(slice(boundary), slice(boundary, None))


def make_exact_key(value: object) -> object:
    """Return a key that distinguishes True, 1 and 1.0, and 0.0 and -0.0, also inside lists."""
    if type(value) is tuple or type(value) is list:
        for item in value:
            if type(item) is not int:
                keys = tuple(map(make_exact_key, value))
                return UNCACHEABLE if UNCACHEABLE in keys else (list, keys)
        return (tuple, *value)
    value_type = type(value)
    if value_type in _EXACTLY_COMPARABLE_TYPES or isinstance(value, Enum):
        return value_type, value
    if isinstance(value, Frozen | TensorType):
        return value_type, value, repr(value)  # Parameters of 0.0 and -0.0 compare equal.
    if value_type is float or isinstance(value, np.generic | np.dtype):
        return value_type, repr(value)
    return UNCACHEABLE


def make_dynamic_input_key(tensors: object) -> CacheKey:
    """Return the array type and dtype of each tensor; raise TypeError if this is no list."""
    if type(tensors) is not list and type(tensors) is not tuple:
        raise TypeError  # An array is iterable too.
    return tuple([(type(tensor), tensor.dtype) for tensor in tensors])


def is_cacheable(key: CacheKey) -> bool:
    return not any(part is UNCACHEABLE for part in key)
