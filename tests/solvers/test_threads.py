"""Lending workers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import scipy.linalg  # noqa: F401  (loads its BLAS before the counts are taken)
import torch
from threadpoolctl import threadpool_info

from torchsysid.support.threads import spread, workers


def test_spread_keeps_the_order_and_reads_ahead_only_so_far():
    numbers, bound = itertools.count(), 50 + 8 * torch.get_num_threads()
    with workers():
        found = list(itertools.islice(spread(lambda n: n * n, numbers), 50))
    assert found == [n * n for n in range(50)]
    assert next(numbers) <= bound


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ZeroDivisionError), workers():
        list(spread(lambda n: 1 / n, [3, 2, 0, 1]))


def test_pools_that_overlap_on_two_threads_restore_the_thread_counts():
    def counts():
        with ThreadPoolExecutor(1) as fresh:
            blas = [i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"]
            return fresh.submit(torch.get_num_threads).result(), blas

    def second():
        with workers():
            entered.set()
            left.wait(10)

    before, entered, left = counts(), Event(), Event()
    with ThreadPoolExecutor(1) as other:
        with workers():
            other.submit(second)
            entered.wait(10)
        left.set()
    assert counts() == before
