import os
import subprocess
import sys
import sysconfig
import venv

from support import ROOT


def _run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


def test_without_a_compiler_it_installs_and_runs_the_other_backends(tmp_path, cold):
    # A new environment that borrows the dependencies, but not this checkout's package.
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/gradwire"
    (site,) = (tmp_path / "env/lib").glob("python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (site / "no_extras.pth").write_text("import sys; sys.modules.update(ray=None, mpi4py=None)")
    tools = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    broken = os.environ | {"CXX": "/no/such/compiler", "PATH": tools}
    options = ["--no-build-isolation", "--no-deps", "--no-index"]
    built = _run(sys.executable, "-m", "pip", "wheel", *options, "-w", tmp_path, ROOT, env=broken)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    installed = _run(python, "-m", "pip", "install", "--ignore-installed", *options, wheel)
    assert installed.returncode == 0, installed.stderr
    assert (site / "gradwire/py.typed").exists()

    run = _run(command, "allreduce", "--model", "tfcnn:resnet20", "--iters", "2", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "Skipped gradwire: no C++ compiler was found at install time; install g++" in run.stdout
    assert "Skipped ray: Ray is missing; install gradwire's extra 'ray'" in run.stdout
    rows = [line.split()[0] for line in run.stdout.splitlines() if "%" in line]
    assert {"gloo", "limit"} <= set(rows)
    assert "gradwire" not in rows

    named = _run(command, "allreduce", "--backend", "gradwire", cwd=tmp_path)
    assert named.returncode == 2
    assert "cannot run gradwire: no C++ compiler" in named.stderr
