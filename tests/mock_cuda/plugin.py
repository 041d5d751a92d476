"""The fixtures of tests that run on the mock."""

import gc
import os
import zlib

import pytest

from tests import mock_cuda


@pytest.fixture(autouse=mock_cuda.ACTIVE)
def _mock_reports(request):
    """Any report fails the test: a race, a fault, a hazard, a spoilt capture, or a missing kernel."""
    from tests.mock_cuda import control

    # Seeded for each test, so that a failure repeats when the test runs alone.
    seed = zlib.crc32(request.node.nodeid.encode(), int(os.environ.get("MOCK_CUDA_SEED", 0)))
    control.set_schedule(os.environ.get("MOCK_CUDA_SCHEDULE", "lazy"), seed)
    yield
    control.set_capacity(control.CAPACITY)
    control.set_capture_pause(0)
    control.advance()
    if reports := control.take_reports():
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.fixture
def mock(_mock_reports):
    """The mock's controls. No work is queued, no memory is cached, and the counts are zero."""
    from tensorbind.memory.cuda.allocator import trim_caches
    from tests.mock_cuda import control

    gc.collect()
    gc.freeze()  # Or each collection would walk all of PyTorch again.
    trim_caches()
    control.advance()
    control.reset_counts()
    return control


@pytest.fixture
def lazy_mock(mock):
    """`mock`, for a test that needs work to stay queued until it is waited for, under any schedule."""
    mock.set_schedule("lazy")
    return mock
