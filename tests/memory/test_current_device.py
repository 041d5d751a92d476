"""Which GPU is current, and which get a context."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorbind.memory.cuda.context import driver
from tests.support.programs import run_program


@pytest.mark.mock
def test_work_on_the_second_gpu_creates_no_context_on_the_first():
    run_program("""
        from concurrent.futures import ThreadPoolExecutor
        from tests.mock_cuda import control
        from tests.support.graphs import NEGATE, predictor

        p = predictor(NEGATE, "cuda:1", cuda_graphs=True)
        for turn in range(4):
            with ThreadPoolExecutor(1) as thread:
                assert thread.submit(p.predict, {"x": [[turn]]}).result()["y"] == -turn
        assert p.run_async().result()[0][0, 0] == -3
        with ThreadPoolExecutor(1) as thread:
            thread.submit(p.close).result()
        assert control.has_context(1) and not control.has_context(0)
    """)


def test_a_gpu_that_is_in_use_becomes_current_again(mock):
    def work():
        driver().create_stream(0)
        with driver().current(1):
            driver().create_stream(0)
            inside = mock.current_device()
        return inside, mock.current_device()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == (1, 0)
