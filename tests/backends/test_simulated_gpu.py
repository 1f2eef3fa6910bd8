import sys
from pathlib import Path

import pytest
import torch
from runs_for_tests import launch


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch's backends in Python")
def test_the_device_path_holds_on_a_simulated_gpu():
    scenarios = Path(__file__).with_name("on_simulated_gpu.py")
    process = launch([sys.executable, "-m", "pytest", "-q", "--tb=short", scenarios])
    out, _ = process.communicate()
    assert process.returncode == 0, out
