import pytest

from app.gateway.settings import GatewaySettings
from tasks.runtime.errors import SetupError
from tasks.runtime.settings import RedisSettings, load, to_env
from workers.settings import WorkerSettings


def test_a_flag_wins_over_our_variable_which_wins_over_the_conventional_one():
    environ = {"PORT": "1", "INFERQ_PORT": "2", "WEB_CONCURRENCY": "4", "INFERQ_HOST": ""}
    assert load(GatewaySettings, {"port": "3"}, environ).port == 3
    assert load(GatewaySettings, {}, environ) == GatewaySettings(port=2, processes=4)


def test_settings_reach_a_child_unchanged():
    given = WorkerSettings(
        engine=("http://a", "http://b"), label=("a=b, c",), dp_aware=True, cost=0.5, role="decode"
    )
    assert load(WorkerSettings, environ=to_env(given)) == given


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLOTS", "0"),
        ("SLOTS", "1.5"),
        ("COST", "nan"),
        ("COST", "inf"),
        ("ROLE", "both"),
        ("DP_AWARE", "maybe"),
    ],
)
def test_a_bad_value_names_its_variable(name, value):
    with pytest.raises(SetupError, match=f"INFERQ_{name} must be .*{value}"):
        load(WorkerSettings, environ={f"INFERQ_{name}": value})


def test_a_namespace_cannot_reach_into_another():
    with pytest.raises(SetupError, match="namespace"):
        RedisSettings(namespace="inferq:job")


def test_on_heroku_the_gateway_binds_every_interface_and_pads(monkeypatch):
    assert (GatewaySettings().bind_host(), GatewaySettings().padding()) == ("127.0.0.1", None)
    monkeypatch.setenv("DYNO", "web.1")
    keyed = GatewaySettings(admin_key="secret")
    assert (keyed.bind_host(), keyed.padding()) == ("0.0.0.0", 20)
