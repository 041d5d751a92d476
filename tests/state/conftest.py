from functools import cache

import pytest

from tests.support import decoders


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives the file of a decoder in `tests.support.decoders`, and exports each only once."""

    @cache
    def export(name, **options):
        return decoders.export(name, tmp_path_factory.mktemp("decoder") / "model.onnx", **options)

    return export
