"""What the scaling tests share."""

from app.scaling.declaration import Declaration, ModelSpec, PoolSpec
from app.scaling.providers import Pool
from app.scaling.reconcile import Reconciler
from app.scaling.settings import ScalerSettings
from app.scaling.workers import Worker


def pool(model="m", role="mixed", target=None, gpus=1, **spec):
    pools = {role: PoolSpec(max=10, target=target, gpus=gpus)}
    return Pool(Declaration(model, ModelSpec(pools=pools, **spec), model), role)


class Passes:
    """Runs the scaler's pass on a provider, with a clock and a fleet that the test sets."""

    def __init__(self, provider, *pools):
        self.pools = pools or (pool(),)
        self.now = 0.0
        self.workers = {}
        self.drained = []
        self.reconciler = Reconciler(provider, self._drain, ScalerSettings(), lambda: self.now)

    def serve(self, jobs_by_name):
        self.workers |= {
            name: Worker(name, "host", "serving", 4, jobs) for name, jobs in jobs_by_name.items()
        }

    def run(self, *counts):
        """The counts go with the pools in their order. Returns the first pool's report."""
        wanted = {each.type: count for each, count in zip(self.pools, counts, strict=False)}
        workers = {each.type: list(self.workers.values()) for each in self.pools}
        self.inventory, self.reports = self.reconciler.run(self.pools, wanted, workers)
        return self.reports[self.pools[0].type]

    def _drain(self, name):
        self.drained.append(name)
        self.workers[name] = Worker(name, "host", "draining", 4, self.workers[name].running)
        return self.workers[name].running
