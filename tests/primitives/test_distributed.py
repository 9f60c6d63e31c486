import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_gloo_ranks(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, tmp_path / "store"], env=env, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        assert [(rank.communicate(timeout=300)[0].splitlines()[-1:], rank.returncode) for rank in ranks] == [
            (["agreed"], 0)
        ] * 2
    finally:
        for rank in ranks:
            rank.kill()
