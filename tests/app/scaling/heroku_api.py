"""A stand-in for the formation and dyno routes of Heroku's Platform API, written from its JSON schema.

Paging, the rate limit and "the highest number goes first" are not in the schema; they follow the Dev Center.
"""

import threading
import uuid

from flask import Flask, jsonify, request
from werkzeug.serving import make_server

TOKEN = "HRKU-stand-in"
PAGE = 2


class HerokuApi:
    def __init__(self, **formation):
        self.formation, self.dynos, self.calls, self.remaining = {}, {}, [], 4500
        for kind, quantity in formation.items():
            self.scale(kind, quantity, "up")
        app = Flask(__name__)
        app.before_request(self._admit)
        app.after_request(self._count)
        app.add_url_rule("/apps/demo/formation", view_func=self._formation, methods=["GET", "PATCH"])
        app.add_url_rule("/apps/demo/dynos", "dynos", lambda: self._page(self.dynos.values()))
        app.add_url_rule("/apps/demo/dynos/<name>", view_func=self._restart, methods=["DELETE"])
        self._server = make_server("127.0.0.1", 0, app)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def scale(self, kind, quantity, state="starting"):
        for number in range(quantity + 1, self.formation.get(kind, 0) + 1):
            del self.dynos[f"{kind}.{number}"]
        for name in (f"{kind}.{number}" for number in range(1, quantity + 1)):
            self.dynos.setdefault(name, {"id": str(uuid.uuid4()), "name": name, "type": kind, "state": state})
        self.formation[kind] = quantity

    @property
    def writes(self):
        return [call for call in self.calls if call[0] != "GET"]

    def _admit(self):
        self.calls.append((request.method, request.path.removeprefix("/apps/demo")))
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return {"id": "unauthorized", "message": "Invalid credentials provided."}, 401
        if request.headers.get("Accept") != "application/vnd.heroku+json; version=3":
            return {"id": "not_acceptable", "message": "Set the Accept header."}, 406
        if not self.remaining:
            return {"id": "rate_limit", "message": "Your account reached the API rate limit."}, 429
        self.remaining -= 1
        return None

    def _count(self, response):
        response.headers["RateLimit-Remaining"] = str(self.remaining)
        return response

    def _formation(self):
        processes = lambda: [{"id": kind, "type": kind, "quantity": n} for kind, n in self.formation.items()]  # noqa: E731
        if request.method == "GET":
            return self._page(processes())
        for update in request.json["updates"]:
            if update.keys() - {"type", "quantity", "dyno_size"} or update["quantity"] < 0:
                return {"id": "invalid_params", "message": "Invalid update."}, 422
            self.scale(update["type"], update["quantity"])
        return processes()

    def _restart(self, name):
        self.dynos[name] |= {"id": str(uuid.uuid4()), "state": "starting"}
        return {}, 202

    def _page(self, items):
        after = request.headers.get("Range", "id ..").removeprefix("id ").partition("..")[0].lstrip("]")
        rest = sorted((item for item in items if item["id"] > after), key=lambda item: item["id"])
        if len(rest) <= PAGE:
            return jsonify(rest)
        return jsonify(rest[:PAGE]), 206, {"Next-Range": f"id ]{rest[PAGE - 1]['id']}..; max={PAGE}"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc):
        self._server.shutdown()
