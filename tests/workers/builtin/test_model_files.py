"""Downloads, from a stand-in for Hugging Face on loopback."""

import threading

import pytest
from flask import Flask, Response, abort
from huggingface_hub import constants
from werkzeug.serving import make_server

from tasks.runtime.errors import SetupError
from workers.builtin.model_files import ModelFiles

COMMIT = "c0ffee" + "0" * 34
FILES = {
    "config.json": b"{}",
    "model.safetensors": bytes(25_000_000),
    "onnx/config.json": b"{}",
    "pytorch_model.bin": b".",
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    app = Flask(__name__)

    @app.get("/api/models/acme/<name>/revision/<revision>")
    def info(name, revision):
        if app.config.get("DOWN") or name != "model":
            abort(503 if app.config.get("DOWN") else 404)
        return {"id": "acme/model", "sha": COMMIT}

    @app.get("/api/models/acme/model/tree/<revision>")
    def tree(revision):
        return [{"type": "file", "path": path, "size": len(data), "oid": "1"} for path, data in FILES.items()]

    @app.get("/acme/model/resolve/<revision>/<path:path>")
    def file(revision, path):
        return Response(
            FILES[path], headers={"x-repo-commit": COMMIT, "etag": f'"{list(FILES).index(path)}"'}
        )

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.port}")
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}",
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield app
    server.shutdown()


def test_a_download_shows_progress_and_takes_only_what_is_needed(hub):
    shown = []
    files = ModelFiles("acme/model", None, shown.append)
    assert [path.name for path in files.folder.iterdir()] == ["config.json"]
    name = files.complete()
    assert sorted(path.name for path in files.folder.iterdir()) == ["config.json", "model.safetensors"]
    assert name == f"acme/model@{COMMIT}"
    assert len(shown) > 1
    assert shown[-1] == "downloading 25 of 25 MB"

    hub.config["DOWN"] = True
    assert ModelFiles("acme/model", None, pytest.fail).complete() == name


@pytest.mark.parametrize("model", ["acme/unknown", "not a model id"])
def test_an_unknown_model_is_a_setup_error(hub, model):
    with pytest.raises(SetupError, match=f"{model} is neither a folder nor"):
        ModelFiles(model, None, print)


def test_an_outage_is_shown_and_waited_out(hub):
    def recover(text):
        assert "trying again" in text
        del hub.config["DOWN"]

    hub.config["DOWN"] = True
    assert ModelFiles("acme/model", None, recover).folder.name == COMMIT
    assert "DOWN" not in hub.config
