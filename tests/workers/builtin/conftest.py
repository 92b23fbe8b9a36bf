import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.workers.builtin.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def local(tiny_model):
    from tests.workers.builtin.tiny import Local

    return Local(tiny_model)


@pytest.fixture(scope="session")
def reciter_model(tmp_path_factory):
    from tests.workers.builtin.reciter import save_reciter

    return save_reciter(tmp_path_factory.mktemp("reciter"))
