import pytest

from tests.app.scaling.etcd_server import EtcdServer


@pytest.fixture(scope="session")
def etcd_server(tmp_path_factory):
    with EtcdServer(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture
def logged(monkeypatch):
    """`logged(module)` is the list of the events that the module logs from then on."""

    def capture(module):
        events = []

        class Log:
            def __getattr__(self, level):
                return lambda event, **fields: events.append(event)

        monkeypatch.setattr(module, "log", Log())
        return events

    return capture
