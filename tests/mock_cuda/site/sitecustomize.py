"""Python runs this as it starts, and so every child of a process on the mock is on it too."""

import importlib.util
from unittest import mock

if importlib.util.find_spec("warploom"):  # a pack's launcher has yet to put it on the path
    import torch

    # tvm-ffi asks this as it loads, after which no fork could use CUDA.
    with mock.patch.object(torch.cuda, "is_available", return_value=bool(torch.version.cuda)):
        import mock_launches

    mock_launches.start()
    if torch.version.cuda:
        import mock_torch

        mock_torch.start()
