import itertools
import random

import numpy as np
import pytest
import torch

from opreg.device.backend import find_backend
from opreg.device.overlap import find_overlaps


@pytest.mark.parametrize(("name", "library"), [("numpy", np), ("torch", torch)])
def test_overlaps_are_the_pairs_with_a_common_element(name, library):
    generator, base = random.Random(0), library.arange(48).reshape(6, 8)

    def make_slice(size):
        start, stop = sorted(generator.choices(range(size + 1), k=2))
        return slice(start, stop, generator.randint(1, 3))

    for _ in range(200):
        views = [base[make_slice(6), make_slice(8)] for _ in range(5)]
        if library is np:
            views[1] = views[1][::-1]
        elements = [set(view.flatten().tolist()) for view in views]
        expected = [
            (first, second)
            for first, second in itertools.combinations(range(5), 2)
            if first < 2 and elements[first] & elements[second]
        ]
        assert sorted(find_overlaps(find_backend(name).arrays, views, 2)) == expected
