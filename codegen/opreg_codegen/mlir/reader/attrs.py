"""Converts an ODS attribute or property to the keys of an attr definition."""

import re
from collections.abc import Callable
from typing import Any

from opreg.support.messages import truncate_repr
from opreg_codegen.mlir.cpp import strip_qualifiers, translate_cpp_type
from opreg_codegen.mlir.reader.records import Record
from opreg_codegen.mlir.reader.values import parse_default

_TYPE_BY_STORAGE = {
    "BoolAttr": "bool",
    "StringAttr": "str",
    "DictionaryAttr": "named_attrs",
    "FlatSymbolRefAttr": "symbol",
    "SymbolRefAttr": "symbol",
}
_VERBATIM = {"type": "verbatim"}
_LIMITS: dict[str, Callable[[str], dict[str, object]]] = {
    r"whose minimum value is (-?\d+)": lambda number: {"min": int(number)},
    r"whose maximum value is (-?\d+)": lambda number: {"max": int(number)},
    r"whose value is non-negative()": lambda _: {"min": 0},
    r"whose value is positive()": lambda _: {"min": 1},
    r"whose value is one of \{(.*)\}": lambda text: {"choices": list(map(int, text.split(",")))},
}
_RANKED_INTEGERS = re.compile(r"(\d+)-bit signless int elements attribute of shape \[(.*)\]")
_STRING_CHOICE = re.compile(r'cast<StringAttr>\(\$_self\)\.getValue\(\)\s*==\s*("(?:\\.|[^"\\])*")')


class AttrReader:
    """Reads the attr `name`, and reports each of its features that opreg cannot represent."""

    def __init__(
        self,
        name: str,
        get_declared_name: Callable[[Record], str | None],
        report_unsupported: Callable[[str], None],
    ) -> None:
        """`get_declared_name` returns the qualified name of an enum or attribute, if any."""
        self._name = name
        self._get_declared_name = get_declared_name
        self._report_unsupported = report_unsupported
        self._enum: Record | None = None

    def read_attr(self, record: Record) -> dict[str, Any]:
        """Return the keys of the attr. Wrappers such as `OptionalAttr` each add a layer."""
        layers = [record]
        while base := layers[-1]["baseAttr"] or layers[-1]["baseProperty"]:
            if base in layers:
                raise ValueError(f"{base.name} is its own base")
            layers.append(base)
        is_property = record.is_a("Property")
        data = self._read_property(layers[-1]) if is_property else self._read_attribute(layers[-1])
        for constraint in (item for layer in layers for item in layer["attrConstraints"] or ()):
            self._add_limits(constraint, data)
        if is_property and layers[1:] and record.is_a("ConfinedProp"):
            self._report_unsupported(f"the limits of {self._name}")
        default = next(filter(None, (layer.get_text("defaultValue") for layer in layers)), "")
        if record["isOptional"] or default:
            data["required"] = False
        if default and data.get("storage") != "unit":
            try:
                data["default"] = self._read_default(default, data["type"], layers[-1])
            except ValueError:
                self._report_unsupported(f"the default {truncate_repr(default)} of {self._name}")
        return data

    def _read_default(self, code: str, attr_type: str, record: Record) -> object:
        if match := _RANKED_INTEGERS.fullmatch(record.get_text("summary")):
            shape, data = (parse_default(text, "list[int]") for text in (f"{{{match[2]}}}", code))
            return {"dtype": f"int{match[1]}", "shape": shape, "data": data}
        return parse_default(code, attr_type, self._enum)

    def _read_attribute(self, record: Record) -> dict[str, Any]:
        storage = strip_qualifiers(record.get_text("storageType"))
        if record.is_a("AttrDef", "EnumInfo"):
            return self._read_declared(record)
        if record.is_a("AnyAttrOf"):
            members = [self._read_attribute(item)["type"] for item in record["allowedAttributes"]]
            is_known = "verbatim" not in members
            return {"type": " | ".join(members)} if is_known else self._read_verbatim(record)
        if storage == "UnitAttr":
            return {"type": "bool", "default": False, "storage": "unit"}
        if storage in ("IntegerAttr", "FloatAttr"):
            return self._read_number(record, "int" if storage == "IntegerAttr" else "float")
        if match := re.fullmatch(r"Dense(I\d+|F\d+|Bool)ArrayAttr", storage):
            if match[1][0] != "I":
                self._report_unsupported(f"that {self._name} is printed as array<...>")
            return {"type": translate_cpp_type(storage)} | _make_storage_key(match[1].lower())
        if record.is_a("TypedArrayAttrBase"):
            return self._read_array(record)
        if storage == "TypeAttr":
            is_function = strip_qualifiers(record.get_text("returnType")) == "FunctionType"
            if not is_function and record.name != "TypeAttr":
                self._report_summary(record)
            return {"type": "function_type" if is_function else "type"}
        if storage.endswith("ElementsAttr"):
            if record.name != "ElementsAttr":
                self._report_summary(record)
            return {"type": "tensor"}
        if storage == "StringAttr":
            return {"type": "str"} | self._read_choices(record["predicate"])
        if storage in _TYPE_BY_STORAGE:
            return {"type": _TYPE_BY_STORAGE[storage]}
        return self._read_verbatim(record)

    def _read_verbatim(self, record: Record) -> dict[str, Any]:
        if record.name != "AnyAttr":
            self._report_summary(record)
        return dict(_VERBATIM)

    def _report_summary(self, record: Record) -> None:
        self._report_unsupported(
            f"that {self._name} is {truncate_repr(record.get_text('summary') or record.name)}"
        )

    def _read_declared(self, record: Record) -> dict[str, Any]:
        self._enum = record if record.is_a("EnumInfo") else record["enum"]
        name = self._get_declared_name(record)
        if record.is_a("AttrDef"):
            return {"type": name} if name else self._read_verbatim(record)
        if not name:
            self._report_unsupported(f"the cases of {self._name}")
        return {"type": name or "int", "storage": f"i{record['bitwidth']}"}

    def _read_number(self, record: Record, kind: str) -> dict[str, Any]:
        element = record["valueType"]
        if element is None:
            return {"type": kind}
        if element.name == "Index":
            return {"type": kind, "storage": "index"}
        if element["bitwidth"] == 1:
            return {"type": "bool"}
        if element.is_a("SI", "UI"):
            self._report_unsupported(f"that {self._name} is printed as {element.name.lower()}")
            return {"type": kind} | ({"min": 0} if element.is_a("UI") else {})
        return {"type": kind} | _make_storage_key(f"{kind[0]}{element['bitwidth']}")

    def _read_array(self, record: Record) -> dict[str, Any]:
        element = AttrReader(
            self._name, self._get_declared_name, self._report_unsupported
        ).read_attr(record["elementAttr"])
        if element["type"] == "verbatim" or element.get("storage") == "unit":
            return dict(_VERBATIM)
        if element["type"] == "int":
            self._report_unsupported(
                f"that {self._name} is printed as [...], and not as array<...>"
            )
        kept = {key: element[key] for key in ("storage", "min", "max", "choices") if key in element}
        return {"type": f"list[{element['type']}]"} | kept

    def _read_property(self, record: Record) -> dict[str, Any]:
        if enum := record["enum"]:
            is_wrapped = record["storeInCustomAttribute"]
            return self._read_declared(record["attrForm"] if is_wrapped else enum)
        if record.is_a("_cls_UnitProp") or record.name == "UnitProp":
            return {"type": "bool", "default": False, "storage": "unit"}
        cpp_type = record.get_text("interfaceType")
        if (kind := translate_cpp_type(cpp_type)) is None or "[" in kind.removeprefix("list["):
            return self._read_verbatim(record)
        width = re.search(r"int(\d+)_t", cpp_type)
        return {"type": kind} | _make_storage_key(f"i{width[1]}" if width else "")

    def _read_choices(self, predicate: Record) -> dict[str, object]:
        """Extract choices from the string comparisons by which dialects express them."""
        code = re.sub(r"(::)?(mlir|llvm)::", "", predicate.get_text("predExpr"))
        literals = _STRING_CHOICE.findall(code)
        has_other_terms = bool(_STRING_CHOICE.sub("", code).strip("()| "))
        if not literals or has_other_terms:
            if predicate.name != "StrAttrPred":
                self._report_unsupported(f"the condition on {self._name}")
            return {}
        return {"choices": [parse_default(text, "str") for text in literals]}

    def _add_limits(self, constraint: Record, data: dict[str, Any]) -> None:
        """Add the limits of `constraint` to `data`, parsed from its summary: no field has them."""
        summary = constraint.get_text("summary")
        if constraint["opregChoices"] is not None:
            data["choices"] = [parse_default(text, "str") for text in constraint["opregChoices"]]
            return
        for part in re.split(r" and (?=whose )", summary):
            limits = [
                make_keys(match[1])
                for pattern, make_keys in _LIMITS.items()
                if "int" in data["type"] and (match := re.fullmatch(pattern, part))
            ]
            if limits:
                data |= limits[0]
            else:
                self._report_unsupported(f"the condition {truncate_repr(part)} on {self._name}")


def _make_storage_key(number_type: str) -> dict[str, str]:
    """Return the `storage` key for a width other than the default of 64 bits."""
    return {"storage": number_type} if number_type in ("i8", "i16", "i32", "f32") else {}
