"""Follows the contributor's page on a copy of the package, and uses what that adds."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import PRIVATE_NETWORK, ROOT

from gradwire import load_result

PAGE = (ROOT / "docs/contributing.md").read_text()

TRAINING_SCRIPT = """
import copy, torch, gradwire, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
module, inputs = torch.nn.Linear(4, 2), torch.randn(2, 3, 4)
alone = copy.deepcopy(module)
optimizer = torch.optim.SGD(module.parameters(), 0.1)
optimizer = gradwire.DistributedOptimizer(optimizer, module, strategy="gather")
module(inputs[dist.get_rank()]).square().mean().backward()
optimizer.step()
alone(inputs).square().mean().backward()
torch.testing.assert_close(module.weight, alone.weight - 0.1 * alone.weight.grad)
print("same as one process")
"""

# Makes a process import the copy, although Gradwire is installed and may be loaded already.
USE_THE_COPY = """
import sys
sys.meta_path[:] = [each for each in sys.meta_path if "gradwire" not in type(each).__module__]
for name in [*sys.modules]:
    if name.partition(".")[0] == "gradwire" and name != "gradwire._core":
        del sys.modules[name]
"""


def follow_section(title, root):
    """Saves the one file that a section of the page shows, and adds its one line to a registry."""
    section = PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    steps = re.findall(r"(?s)`(src/\S+\.py)`[^\n]*\n\n```\w+\n(.*?)```", section)
    (file, code), (registry, line) = steps
    assert line.count("\n") == 1
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).with_name("__init__.py").touch()
    (root / file).write_text(code)
    text = (root / registry).read_text()
    (root / registry).write_text(text.replace("\n]\n", f"\n{line.removeprefix('+')}]\n", 1))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Returns a folder with a copy of the source, to which the page's examples are added."""
    root = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src", root / "src")
    shutil.copy(find_spec("gradwire._core").origin, root / "src/gradwire")
    (root / "src/sitecustomize.py").write_text(USE_THE_COPY)
    follow_section("Add a strategy", root)
    follow_section("Add a benchmark", root)
    return root


def run_module(root, line):
    command = [*PRIVATE_NETWORK, sys.executable, "-m", *line.split()]
    env = os.environ | {"PYTHONPATH": str(root / "src")}
    run = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_a_new_strategy_trains_like_one_process(checkout):
    (checkout / "train.py").write_text(TRAINING_SCRIPT)
    line = "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 train.py"
    assert run_module(checkout, line).count("same as one process") == 2


def test_a_new_strategy_is_timed_tuned_predicted_and_reported(checkout):
    flags = "--model mlp-small --strategy gather"
    for name, line in {
        "train": f"train {flags},ddp --iters 2",
        "tune": f"tune {flags} --backend gloo --budget 1s --launches 1",
        "predict": f"predict {flags} --from train.json --hosts 2 --link 1gbit",
    }.items():
        assert "gather" in run_module(checkout, f"gradwire {line} --out {name}.json")
        rows = load_result(checkout / f"{name}.json").measurements
        assert {row.status for row in rows if row.settings.get("strategy") == "gather"} == {"ok"}
    run_module(checkout, "gradwire report train.json --out report.md")
    assert "gather (gradwire)" in (checkout / "report.md").read_text()


def test_a_new_benchmark_is_listed_run_compared_and_reported(checkout):
    assert re.search("broadcast +Time a broadcast", run_module(checkout, "gradwire --help"))
    out = run_module(checkout, "gradwire broadcast --backend gradwire,gloo --iters 2 --out b.json")
    assert len(re.findall(r"broadcast +1 MiB +(gloo|gradwire) +\d", out)) == 2
    assert "broadcast" in run_module(checkout, "gradwire compare b.json b.json")
    run_module(checkout, "gradwire report b.json --out b.md")
    assert "broadcast" in (checkout / "b.md").read_text()
