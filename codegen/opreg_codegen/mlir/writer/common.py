"""Helpers that the ODS and IRDL writers share."""

from collections.abc import Iterable

from opreg.ir.text.attribute_printer import format_attr
from opreg.model.attrs import Attr
from opreg.model.spec import OpSpec
from opreg.support.errors import Location, Problem


def is_dense(attr: Attr) -> bool:
    """Return whether IR text prints the attr's lists as `array<...>`."""
    return format_attr(attr, ()).startswith("array")


def find_unsupported_features(spec: OpSpec) -> list[str]:
    """Return the features of `spec` that neither ODS nor IRDL can express."""
    ports = spec.inputs + spec.outputs
    derived = [
        variable.name
        for variable in spec.types
        if variable.promotes or variable.attr or variable.rule
    ]
    features = {
        "the formats": any(port.formats for port in ports)
        or any(cell.format for row in spec.rows for cell in row),
        f"how {', '.join(derived)} {'are' if derived[1:] else 'is'} derived": derived,
        "the counts of outputs": any(port.count for port in ports),
        "the valid elements": any(port.valid for port in ports),
        "the requirements": spec.require,
        "the targets": spec.targets,
        "the in-place updates": spec.refs,
        "the arguments and results of regions": any(region.arguments for region in spec.regions),
        "the Python checks": spec.infer or spec.verify,
    }
    return [feature for feature, is_present in features.items() if is_present]


def make_warnings(
    location: Location, name: str, target: str, features: Iterable[str]
) -> list[Problem]:
    """Return one warning that lists the unsupported features, or [] if there are none."""
    text = "; ".join(dict.fromkeys(features))
    message = f"{target} cannot express: {text}"
    return [Problem(location, message, name, warning=True)] if text else []
