from concurrent.futures import ThreadPoolExecutor

from tasks.redis.fair_semaphore import FairSemaphore
from tests.support import until


def test_a_caller_that_comes_straight_back_goes_behind_the_waiters():
    turns, order = FairSemaphore(1), []

    def take(name):
        with turns:
            order.append(name)

    with ThreadPoolExecutor(3) as pool:
        with turns:
            for count, name in enumerate("abc", 1):
                pool.submit(take, name)
                until(lambda count=count: len(turns._waiting) == count)
        take("again")
    assert order == ["a", "b", "c", "again"]
