import gc

import pytest

import opreg
from opreg import ir
from support import make_zeros

THRESHOLD = 1234


@pytest.fixture(autouse=True)
def set_gc_threshold():
    """Start from a known threshold, whatever an earlier trace has left."""
    original = gc.get_threshold()
    gc.set_threshold(THRESHOLD)
    yield
    gc.set_threshold(*original)


def test_threshold_is_raised_during_nested_traces_and_then_restored():
    before, thresholds = gc.get_threshold(), []

    def traced_function(x):
        opreg.trace(lambda y: y, x.type)
        thresholds.append(gc.get_threshold()[0])

    opreg.trace(traced_function, make_zeros(1))
    assert thresholds[0] > THRESHOLD
    assert gc.get_threshold() == before


def test_threshold_is_restored_after_an_error():
    with pytest.raises(ZeroDivisionError):
        opreg.trace(lambda: 1 / 0)
    assert gc.get_threshold()[0] == THRESHOLD
    with pytest.raises(opreg.DefinitionError):
        ir.parse("?")
    assert gc.get_threshold()[0] == THRESHOLD


def test_disabled_collection_stays_disabled():
    gc.set_threshold(0)
    thresholds = []
    opreg.trace(lambda: thresholds.append(gc.get_threshold()[0]))
    assert thresholds == [0]
