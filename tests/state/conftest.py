import os
from functools import partial
from pathlib import Path

import pytest

from tests.support import decoders


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives the file of a decoder in `tests.support.decoders`."""
    folder = os.environ.get("TENSORBIND_TEST_DECODERS") or tmp_path_factory.mktemp("decoders")
    return partial(decoders.export_once, Path(folder))
