"""Usage: scripts/mock-cuda COMMAND [ARGUMENT...]. Runs it, and its children, on the mock CUDA libraries."""

import os
import sys

from tests.mock_cuda import building

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], building.environment(building.build()))
except (building.UnavailableError, OSError) as error:
    sys.exit(str(error))
