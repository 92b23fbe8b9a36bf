import itertools
import os
import subprocess
import sys
from unittest import mock

from tasks.runtime.pacing import paced


def rests_while_moving(data):
    """With a millisecond of work for each step."""
    with mock.patch("tasks.runtime.pacing.time") as clock:
        clock.process_time.side_effect = (each / 1000 for each in itertools.count())
        assert b"".join(paced(data)) == data
    return [round(call.args[0], 4) for call in clock.sleep.call_args_list]


def test_a_small_value_moves_without_a_pause():
    assert rests_while_moving(b"x" * 400_000) == []


def test_only_what_is_beyond_an_ordinary_prompt_is_slowed():
    assert rests_while_moving(bytes(5 << 20)) == [0] * 8 + [0.003] * 2


def test_a_process_of_low_priority_has_a_session_of_its_own():
    code = (
        "import os; from tasks.runtime.pacing import lower_priority; lower_priority();"
        "print(os.nice(0), os.getsid(0) == os.getpid())"
    )
    nice, alone = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (int(nice), alone) == (min(os.nice(0) + 10, 19), "True")
