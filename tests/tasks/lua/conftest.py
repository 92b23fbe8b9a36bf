import pytest

from tests.tasks.lua.rig import open_rig


@pytest.fixture
def rig(store):
    with open_rig(store) as rig:
        yield rig
