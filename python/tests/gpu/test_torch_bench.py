import re
import subprocess
import sys

from gpu_rig import NATIVE


def test_the_gpu_benchmark_has_a_dry_run(torch, program):
    command = [sys.executable, NATIVE.parent / "bench/gpu_torch.py", "--dry-run"]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    rows = re.findall(r"^(?:decode|rows|kv|large) .*", table, re.MULTILINE)
    assert len(rows) > 20 and "TENSORFERRY_PACK=kernel" in table and "the client's own copy" in table
    assert not re.search(r"\d", re.sub(r"target.*|=0", "", "\n".join(rows))), "it reports no times"
