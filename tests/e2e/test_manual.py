"""The manual's examples, taken from its pages and run."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from made_traces import MadeUpJob, write_json
from made_up import command
from support import PRIVATE_NETWORK, ROOT
from test_flight_recorder import dump
from test_import import OSU, nccl
from test_nccl_info import host_lines

from gradwire import Plan
from gradwire.launch.local.supervisor_client import SupervisorClient
from gradwire.watch.job_process import JobProcess

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, page="*"):
    texts = [each.read_text() for each in PAGES if each.match(f"{page}.md")]
    return [found for text in texts for found in re.findall(rf"(?s)```{language}\n(.*?)```", text)]


LINES = {
    found[1]: None
    for block in blocks("sh")
    for line in block.splitlines()
    if (found := re.search(r"(?:^| )gradwire ([a-z][^#]*?) *(?:#.*)?$", line))
}
OWN = """
import torch, gradwire
build_model = lambda: torch.nn.Linear(4, 2)
loader_for = lambda worker: [torch.ones(3, 4) * worker]
loss = lambda a, b: (a(b) if callable(a) else a - b).square().mean()
def create(worker, device):
    module = build_model()
    return gradwire.Replica(module, torch.optim.SGD(module.parameters()), loader_for(worker), loss)
"""


class Started(BaseException):
    pass


def _refuse_to_start(*_):
    raise Started


@pytest.mark.parametrize("line", LINES)
def test_each_command_runs_to_its_end_or_to_the_start_of_its_ranks(line, tmp_path, monkeypatch):
    """Other tests run ranks. These would take the best part of an hour."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SupervisorClient, "__init__", _refuse_to_start)
    monkeypatch.setattr("gradwire.launch.ray.pool.ray_pool", _refuse_to_start)
    monkeypatch.setattr(
        "gradwire.launch.local.fork_server.fork_server", lambda _: contextlib.nullcontext()
    )
    monkeypatch.setattr(JobProcess, "__init__", _refuse_to_start)
    monkeypatch.setattr("gradwire.benchmarks.tune.job_runs.JobRunner.run", _refuse_to_start)
    monkeypatch.setattr("gradwire.harness.memory.free_memory", lambda: 2**40)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    for name in ("survey", "old", "new"):
        shutil.copy(ROOT / "tests/released/result-1-survey.json", f"{name}.json")
    for rank, name in ((0, "rank0"), (1, "rank8")):
        shutil.copy(
            ROOT / f"tests/released/job-1.rank{rank}.records.json", f"job.{name}.records.json"
        )
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")  # noqa: PTH120
    Plan().save("plan.json")
    (tmp_path / "train.py").write_text(OWN)
    (tmp_path / "all_reduce.log").write_text(nccl())
    MadeUpJob().write(tmp_path / "traces")
    assert command("import", "traces", "--hosts", 2, "--out", "job.json")[0] == 0
    (tmp_path / "dumps").mkdir()
    write_json(dump(0, []), tmp_path / "dumps/trace_0")
    (tmp_path / "slurm-1234.out").write_text("\n".join(host_lines(0)))
    (tmp_path / "osu.log").write_text(OSU)
    (tmp_path / "build").symlink_to(ROOT / "build")
    line = re.sub(r"hf:\S+", "mlp", line).replace("import --", "import osu.log --")
    try:
        status, _, errors = command(*shlex.split(line))
    except Started:
        return
    assert status == 0 or re.search("--launches 5|needs a GPU|add --yes", errors), errors


def python(code, folder, *launcher):
    (folder / "script.py").write_text(code)
    words = [*PRIVATE_NETWORK, sys.executable, *launcher, "script.py"]
    env = os.environ | {"PYTHONPATH": str(folder)}
    run = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_examples_for_ones_own_loop(tmp_path):
    start = f"{OWN}\nimport torch.distributed as dist\n"
    fresh = """
module, loader = build_model(), [(torch.ones(3, 4), torch.ones(3, 2))] * 3
optimizer = torch.optim.AdamW(module.parameters())
"""
    found = [
        each for each in blocks("python") if re.search("init_process|Optimizer\\(|_hook", each)
    ]
    assert len(found) == 6
    # Each joins a group, or needs one. A process can join only once, so the rest use the first's.
    once = "dist.init_process_group = lambda name: None\n"
    code = start + found[0] + once + "".join(fresh + each for each in found[1:])
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    out = python(
        f"{code}\nprint(dist.get_backend(), type(optimizer).__name__)", tmp_path, *launcher
    )
    assert out.count("gradwire") == out.count("DistributedOptimizer") == 2


def test_the_examples_with_no_loop_and_of_results(tmp_path):
    shutil.copy(ROOT / "tests/released/result-1-survey.json", tmp_path / "run.json")
    out = python(OWN + blocks("python", "training")[-1] + blocks("python", "results")[0], tmp_path)
    assert (out.count("{'loss': "), "gloo {" in out) == (1000, True)
    assert (tmp_path / "run.ckpt").exists()


def test_the_example_of_profiling_gives_a_trace_of_ten_steps(tmp_path):
    start = f"{OWN}\nmodule, loader = build_model(), loader_for(1) * 20\n"
    start += "train_on = lambda batch: loss(module, batch).backward()\n"
    python(start + blocks("python", "importing")[0], tmp_path)
    assert "\n10 steps\n" in command("import", tmp_path / "traces")[1]


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
                anchors = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
                ]
                assert anchor in anchors, (page.name, file, anchor)
