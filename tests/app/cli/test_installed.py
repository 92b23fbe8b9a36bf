"""inferq installed outside the checkout. Each test downloads every dependency."""

import subprocess
import sys

import pytest

from tests.app.cli.programs import ROOT
from tests.app.cli.running import Up, alive, private_cluster
from tests.sim import answer
from tests.support import free_port


@pytest.mark.optin
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git", "heroku"])
def test_up_serves(tmp_path, source):
    scripts = tmp_path / "my venv/bin"
    subprocess.run([sys.executable, "-m", "venv", scripts.parent], check=True)
    wanted = (
        ["-c", "constraints.txt", f"git+{ROOT.as_uri()}"] if source == "git" else ["-r", "requirements.txt"]
    )
    if source == "wheel":
        subprocess.run([scripts / "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        wanted = ["-c", "constraints.txt", *tmp_path.glob("*.whl")]
    subprocess.run([scripts / "pip", "install", *wanted], cwd=ROOT, check=True)

    class Installed(Up):
        def start(self):
            command, *rest = self._launch
            self._launch = ([scripts / "inferq", *command[command.index("up") :]], *rest)
            super().start()

    (tmp_path / "app.py").write_text("raise SystemExit('the wrong module was imported')")
    with private_cluster(tmp_path) as cluster:
        up = cluster.start("up", kind=Installed, port=free_port(), engine=cluster.sim().url).wait()
        assert up.chat(max_tokens=3).json()["choices"][0]["message"]["content"] == answer("Hello", 3)
        assert "<form" in up.get("/").text
        family = up.family()
        assert (up.stop(), alive(family)) == (0, [])
