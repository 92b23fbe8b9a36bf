from urllib.parse import quote

import pytest

from tasks.queue.models import declare_model, set_alias

FOLDER = "/srv/weights/tiny"


@pytest.fixture(scope="module")
def web(shared_cluster):
    return shared_cluster.web()


def test_a_context_is_the_least_among_the_nodes_that_a_name_leads_to(web, shared_cluster):
    store, sim = shared_cluster.store, shared_cluster.sim
    shared_cluster.worker(
        sim(dialect="vllm", model="old", context=8000),
        sim(dialect="vllm", model="old", context=4000),
        sim(dialect="vllm", model="new", context=16000),
        sim(dialect="ollama", model="first,second", context=2000),
    )
    declare_model(store, "asleep", "{}")
    set_alias(store, "moved", "new")
    set_alias(store, "moving", "old")
    set_alias(store, "moving", "new", 10)
    expected = {"old": 4000, "new": 16000, "moved": 16000, "moving": 4000, "first": 2000}
    expected |= {"second": None, "asleep": None}
    client = web.openai()
    assert {each.id: each.max_model_len for each in client.models.list()}.items() >= expected.items()
    assert {name: client.models.retrieve(name).max_model_len for name in expected} == expected


@pytest.mark.parametrize("name", [FOLDER, "org/name", "./tiny", "folder/", "a//b", "/v1/v1/x"])
def test_a_name_may_have_slashes_anywhere(web, name):
    declared = web.request("PUT", f"/admin/api/models/{quote(name, safe='')}", json={}, allow_redirects=False)
    assert declared.status_code == 200, declared.text
    assert web.openai().models.retrieve(name).id == name


def test_a_folders_name_is_found_with_its_slashes_plain_or_merged(web, shared_cluster):
    declare_model(shared_cluster.store, FOLDER, "{}")
    for path in (f"/v1/models/{FOLDER}", f"/v1/models{FOLDER}"):
        assert web.get(path, allow_redirects=False).json()["id"] == FOLDER
