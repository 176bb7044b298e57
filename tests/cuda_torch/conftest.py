"""These need a CUDA build of torch on the mock, with two sm90, two sm100 and an sm80: `make test-cuda`."""

import sys

collect_ignore_glob = [] if "mock_torch" in sys.modules else ["test_*.py"]
