import json
from pathlib import Path

import pytest

from app.scaling.providers import ProviderError
from app.scaling.providers.heroku import HerokuProvider
from app.scaling.settings import ScalerSettings
from tasks.runtime.errors import SetupError
from tests.app.scaling.heroku_api import TOKEN, HerokuApi
from tests.app.scaling.support import Passes, pool


@pytest.fixture
def heroku():
    with HerokuApi(web=2, clock=1, worker=3, prefill=0, decode=0) as api:
        yield api


def passes_on(heroku, *pools, token=TOKEN, pause=3600):
    settings = ScalerSettings(heroku_url=heroku.url, heroku_app="demo", heroku_api_key=token)
    return Passes(HerokuProvider(settings, pause), *pools)


def test_all_pages_are_read_and_all_pools_grow_in_one_call(heroku):
    passes = passes_on(heroku, pool(), pool(role="prefill"), pool(role="decode"))
    passes.run(4, 1, 2)
    assert sorted(each.address for each in passes.inventory.members) == ["worker.1", "worker.2", "worker.3"]
    assert heroku.formation == {"web": 2, "clock": 1, "worker": 4, "prefill": 1, "decode": 2}
    assert not passes.run(4, 1, 2).done
    assert heroku.writes == [("PATCH", "/formation")]


def test_the_dynos_that_heroku_will_take_are_drained_and_go_in_its_order(heroku):
    passes = passes_on(heroku)
    passes.serve({"worker.1": 0, "worker.2": 0, "worker.3": 4})
    passes.run(1)
    assert (passes.drained, heroku.writes) == (["worker.3", "worker.2"], [])
    del passes.workers["worker.3"]
    heroku.dynos["worker.3"]["state"] = "crashed"  # as Heroku sees any exit
    passes.run(1)
    assert passes.run(1).done
    assert (heroku.formation["worker"], heroku.writes) == (1, [("PATCH", "/formation")])


def test_a_crashed_dyno_is_restarted(heroku):
    heroku.dynos["worker.2"]["state"] = "crashed"
    assert passes_on(heroku).run(3).problem == "dyno worker.2 crashed"
    assert (heroku.formation["worker"], heroku.dynos["worker.2"]["state"]) == (3, "starting")


def test_other_process_types_are_never_scaled(heroku):
    passes = passes_on(heroku, pool("a", target="web"), pool("b", target="gone"), pool("c"), pool("d"))
    passes.run(0, 1, 3, 0)
    assert [report.problem for report in passes.reports.values()] == [
        "the app has no worker process type named web",
        "the app has no worker process type named gone",
        None,
        "worker already serves c; declare another --target",
    ]
    assert heroku.writes == []


@pytest.mark.parametrize("remaining", [0, 50])
def test_no_calls_for_a_while_near_the_rate_limit(heroku, remaining):
    heroku.remaining, passes = remaining, passes_on(heroku)
    with pytest.raises(ProviderError, match="rate limit"):
        passes.run(3)
        passes.run(3)
    heroku.calls.clear()
    with pytest.raises(ProviderError, match="rate limit"):
        passes.run(3)
    assert heroku.calls == []


def test_it_carries_on_after_the_pause(heroku):
    heroku.remaining, passes = 0, passes_on(heroku, pause=0)
    with pytest.raises(ProviderError, match="429"):
        passes.run(4)
    heroku.remaining = 4500
    passes.run(4)
    assert heroku.formation["worker"] == 4


def test_a_wrong_or_missing_token_is_named_but_not_shown(heroku):
    with pytest.raises(ProviderError, match="401") as failure:
        passes_on(heroku, token="wrong-token").run(1)
    assert "wrong-token" not in str(failure.value)
    with pytest.raises(SetupError, match="HEROKU_API_KEY"):
        passes_on(heroku, token=None)


def test_app_json_generates_the_admin_key_and_names_real_processes():
    root = Path(__file__).parents[3]
    manifest = json.loads((root / "app.json").read_text())
    assert manifest["env"]["INFERQ_ADMIN_KEY"]["generator"] == "secret"
    processes = {line.partition(":")[0] for line in (root / "Procfile").read_text().splitlines()}
    assert manifest["formation"].keys() <= processes


def test_dynos_without_a_number_are_not_drained_on_a_guess(heroku):
    for number in (1, 2, 3):
        heroku.dynos[f"worker.{number}"]["name"] = f"worker-12a34bcd56-7efg{number}"
    passes = passes_on(heroku)
    passes.serve({f"worker-12a34bcd56-7efg{number}": 2 for number in (1, 2, 3)})
    passes.run(1)
    assert (passes.drained, heroku.formation["worker"], passes.run(1).done) == ([], 1, True)
