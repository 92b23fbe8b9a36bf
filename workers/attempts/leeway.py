"""What a translated request can do without, if its engine refuses it.

Its client knows nothing of this engine. So it may send fields that the engine does not have, and a
`max_tokens` that leaves the prompt no room, meaning only that the answer is to be no longer.
"""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from tasks.engine import Call, Outputs, Rejected
from tasks.queue.records import Job
from workers.attempts.overflow import as_overflow, is_overflow

_MOST_REMEMBERED = 4096


class Leeway:
    """One node's. It remembers by key what was refused, so that no key can have another's fields left out."""

    def __init__(self) -> None:
        self._refused: set[tuple[str, str, str, str]] = set()

    def outputs(self, job: Job, call: Call, run: Callable[[Call], Outputs]) -> Outputs:
        """`run(call)`, again with less for as long as that may help. Any job's overflow is said plainly."""
        optional = {
            name: (job.owner, job.model, name, str(call.body[name])[:100])
            for name in call.optional
            if name in call.body
        }
        left_out = {name for name, memory in optional.items() if memory in self._refused}
        named: set[str] = set()
        while True:
            body = {name: value for name, value in call.body.items() if name not in left_out}
            with closing(run(replace(call, body=body) if left_out else call)) as outputs:
                try:
                    for output in outputs:
                        yield output
                        if output.data:
                            break
                except Rejected as error:
                    left_out |= self._less(job, error, body, optional.keys() - left_out, named)
                    continue
                if len(self._refused) > _MOST_REMEMBERED:
                    self._refused.clear()
                self._refused.update(map(optional.__getitem__, named))
                yield from outputs
                return

    @staticmethod
    def _less(
        job: Job, error: Rejected, body: dict[str, object], optional: set[str], named: set[str]
    ) -> set[str]:
        """The fields to leave out next. Raises the error if there are none."""
        if is_overflow(error):
            # Without a limit, the answer gets what is left of the context, which is less.
            if job.dialect and "max_tokens" in body:
                return {"max_tokens"}
            raise as_overflow(error, None if job.dialect else job.max_tokens)
        if error.status not in (400, 422) or not optional:
            raise error
        in_error = optional.intersection(re.findall(r"[\w-]+", f"{error} {error.error.get('param')}"))
        named |= in_error
        return in_error or optional
