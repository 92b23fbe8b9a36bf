import pytest

from tests.queue.rig import open_rig


@pytest.fixture
def rig(store):
    with open_rig(store) as rig:
        yield rig
