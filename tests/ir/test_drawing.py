import opreg
from opreg import ir
from opreg_ops import ge
from support import define_op, make_zeros


def test_drawings_escape_attr_text():
    op = define_op("inputs: {x: float32}\nattrs: {s: str}\noutputs: {y: float32}")
    graph = opreg.trace(
        lambda x: ge.if_(x, [x], then_branch=lambda x: op(x, s='"]<b>\\'), else_branch=lambda x: x),
        make_zeros(2),
    )
    chart, dot = ir.draw(graph), ir.draw(graph, "dot")
    assert chart.count("subgraph") == chart.count("\n  end") == 2
    assert 'n3["test.Op<br>s=#39;#34;#93;#60;b#62;#92;#92;#39;"]' in chart
    assert r"""n3 [label="test.Op\ns='\"]<b>\\\\'"];""" in dot
    assert "n2 --> n3" in chart and "n2 -> n3" in dot
    assert graph._repr_mimebundle_()["text/vnd.mermaid"] == chart
