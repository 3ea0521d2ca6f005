import re
import sys

import pytest

from benchmarks import gpu


async def test_the_gpu_benchmark_runs_whole_on_toy_models(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "--toy"])
    monkeypatch.setattr(gpu, "ROUNDS", 1)
    monkeypatch.setattr(gpu, "log_to_stderr", lambda _: None)
    with pytest.raises(SystemExit):
        await gpu.main()
    report = capsys.readouterr().out
    assert len(re.findall("met +correlation with the peer's logits: 1,", report)) == 3
    assert "p99 ms" in report
