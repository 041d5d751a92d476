"""PyTorch and CuPy on a real GPU, with a slow producer or consumer on another stream."""

import importlib

import numpy as np
import pytest

import tensorbind as tb
from tests.support.graphs import NEGATE, handles, predictor

pytestmark = pytest.mark.card
SLOW_CYCLES = 200_000_000


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture(params=[False, True], ids=["plain", "graph"])
def p(request):
    return predictor(NEGATE, "cuda:0", cuda_graphs=request.param)


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_run_waits_for_a_slow_producer_each_time(torch, p, side_stream):
    x, y = handles(p, "x", "y")
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else torch.cuda.default_stream()):
        source = torch.zeros(256, 256, device="cuda")
        x.share_external_data(source)
        assert x.data_ptr() == source.data_ptr()
        for turn in range(1, 5):
            torch.cuda._sleep(SLOW_CYCLES)
            source.fill_(turn)
            p.run()
            result = torch.from_dlpack(y)
            assert result.data_ptr() == y.data_ptr()
            assert bool((result == -turn).all())


def test_a_result_is_not_recycled_under_a_slow_consumer(torch, p):
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for turn in range(4):
            result = torch.from_dlpack(p.run([np.full((256, 256), turn, np.float32)])[0])
            torch.cuda._sleep(SLOW_CYCLES)
            copies.append(result.clone())
            del result
        assert [float(copy.max()) for copy in copies] == [0, -1, -2, -3]


def test_a_source_that_is_freed_in_flight_is_not_reused_under_the_run(torch, p):
    (x,) = handles(p, "x")
    for turn in range(4):
        x.copy_from_cpu(torch.full((4096, 4096), float(turn), device="cuda"))
        usurper = torch.full((4096, 4096), 99.0, device="cuda")
        assert bool((torch.from_dlpack(p.run_async().result()[0]) == -turn).all())
        del usurper


@pytest.mark.parametrize("default", [False, True])
def test_a_callers_stream_orders_memory_that_is_given_by_address(torch, default):
    stream = torch.cuda.default_stream() if default else torch.cuda.Stream()
    p = tb.create_predictor(tb.Config(NEGATE, device="cuda:0"), stream=stream)
    x, y = handles(p, "x", "y")
    with torch.cuda.stream(stream):
        source, target = torch.zeros(2, 64, 64, device="cuda")
        x.set_data([64, 64], "float32", source.data_ptr(), place="cuda")
        y.set_data([64, 64], "float32", target.data_ptr(), place="cuda")
        torch.cuda._sleep(SLOW_CYCLES)
        source.fill_(3)
        future = p.run_async()
        assert bool((target == -3).all())
    future.result()


def test_cupy_arrays_go_in_and_come_out_through_the_array_interface(p):
    cupy = importlib.import_module("cupy")

    class OnlyTheInterface:
        def __init__(self, array):
            self.array = array

        __cuda_array_interface__ = property(lambda self: self.array.__cuda_array_interface__)

    x, y = handles(p, "x", "y")
    with cupy.cuda.Stream(non_blocking=True):
        source = cupy.zeros((2048, 2048), cupy.float32)
        x.share_external_data(OnlyTheInterface(source))
        for turn in range(3):
            source.fill(turn)
            p.run()
            assert bool((cupy.asarray(y.data()) == -turn).all())
