from tests.workers.engines.conftest import connect, sims, started_sims  # noqa: F401
