import json

from support import ROOT

EXAMPLE = ROOT / "examples/ops.yaml"


def test_contract_is_shown_as_json_and_text(cli):
    (op,) = json.loads(cli("show", EXAMPLE, "--op", "RowScale", "--json")[1])["ops"]
    assert (op["name"], op["dialect"], op["line"]) == ("RowScale", "acme", 16)
    assert [(port["kind"], port["dtypes"]) for port in op["inputs"][1:]] == [
        ("required", ["float32"]),
        ("optional", ["float16", "float32"]),
    ]
    assert op["attrs"][0].items() >= {"type": "float", "required": False, "default": 6.0}.items()
    assert "on ascend310p: T is float16 | float32" in cli("show", "AddRmsNorm")[1]
