import numpy as np
import pytest

from support import define_op, expect_call_error


def define_checked_op(valid):
    return define_op(
        f"inputs: {{x: {{type: 'int64[N]', valid: {valid}}}}}\noutputs: {{y: 'int64[N]'}}",
        lambda x: x,
    )


@pytest.mark.parametrize(
    ("valid", "accepted", "refused", "message"),
    [
        ("{first: 0, last: N}", [0, 9, 3], [1, 9, 3], "must start with 0, not 1"),
        ("{first: N - 1}", [1, 5], [2, 5], "must start with 1, not 2"),
        ("{min: 0, sentinels: [-100]}", [0, -100], [0, -99], "at least 0 or -100, but has -99"),
        ("{max: N, sentinels: [7]}", [2, 7], [7, 3], "at most 2 or 7, but has 3 at [1]"),
        ("{unique: true, sentinels: [-1]}", [-1, 4, -1], [4, -1, 4], "a value twice"),
        ("{sorted: true, sentinels: [-1]}", [3, 4, -1], [4, -1, 3], "must not decrease"),
    ],
)
def test_first_and_sentinels_are_checked_on_each_call(valid, accepted, refused, message):
    op = define_checked_op(valid)
    assert op(np.array(accepted)).tolist() == accepted
    with expect_call_error("input 'x'", message):
        op(np.array(refused))
