import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.mock_cuda import build

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | build(Path(folder)), check=False).returncode)
