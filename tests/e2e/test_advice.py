"""`gradwire survey` and `gradwire tune`."""

import pytest
from made_up import command, made, render, timed
from support import ROOT, gradwire

from gradwire import Plan, load_result
from gradwire.benchmarks.survey.report import render_survey
from gradwire.benchmarks.train.advice import change_to, plan_of
from gradwire.benchmarks.tune.recommendation import recommendations
from gradwire.benchmarks.tune.report import render_tuning
from gradwire.render.terminal import show
from gradwire.results.loading import load_for_display


def test_a_survey_of_two_hosts_is_one_screen_a_result_and_a_page(tmp_path):
    flags = "--model mlp-small --emulate-hosts 2 --link 2gbit --budget 1s --backend gradwire,gloo"
    run = gradwire("survey", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    page, file = sorted(tmp_path.iterdir())
    result = load_result(file)
    assert result.complete
    assert {row.benchmark for row in result.measurements if row.status == "ok"} == {
        *("latency", "bandwidth", "transfer", "matmul", "allreduce", "train")
    }
    assert len(run.stdout.splitlines()) <= 30
    assert "The links deliver" in run.stdout
    assert page.read_text().count("<svg") == 7
    assert command("compare", file, file)[0] == 0

    # The answer about the model leads: on the screen, in the charts and in the report's tables.
    assert_in_order(
        run.stdout,
        "The fastest training step of mlp-small takes",
        "of the speed without synchronisation",
        "\nall-reduce ",
        "\nfetch 1 KiB",
        "\nremote matmul",
    )
    titles = ["Training", "All-reduce", "Transfer", "Matmul"]
    for tag in ("<figcaption>", "<h2>"):
        assert_in_order(page.read_text(), *(tag + title for title in titles))


def assert_in_order(text, *phrases):
    places = [text.index(phrase) for phrase in phrases]
    assert places == sorted(places), text


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/snapshots/inputs/*.json")), ids=lambda file: file.stem
)
def test_tables_fit_a_terminal_of_100_columns(file, capsys):
    result = load_for_display(file)
    show(render(result) + (render_survey(result) if file.stem == "survey" else []))
    rules = [line for line in capsys.readouterr().out.splitlines() if line.startswith("─")]
    assert 0 < max(map(len, rules)) <= 100


def test_a_survey_of_a_model_that_has_only_shapes_leaves_out_training(tmp_path):
    (tmp_path / "shapes.json").write_text("[[64, 64], [64]]")
    flags = "--model shapes.json --budget 1s --backend gradwire --out a.json"
    run = gradwire("survey", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "Left out training: shapes.json is no module to train" in run.stdout
    assert (tmp_path / "a.html").exists()


OWN = """
import torch, gradwire

class Own(torch.optim.SGD):
    pass

def create(worker, device):
    module = torch.nn.Sequential(*(torch.nn.Linear(400, 400) for _ in range(4)))
    optimizer, batches = Own(module.parameters(), 1e-4), [torch.ones(2, 400)]
    assert torch.distributed.get_rank() == worker
    return gradwire.Replica(module, optimizer, batches, lambda m, x: m(x).square().mean())
"""


def test_tuning_a_users_model_writes_a_plan_that_trains(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    flags = """--model own.py:create --budget 5s --launches 1 --backend gradwire --plan-out p.json
        --out a.json"""
    run = gradwire("tune", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "Left out ps: the strategy ps cannot tell that Own" in run.stdout
    assert run.stdout.index("If you stay on DDP") < run.stdout.index("Best Gradwire plan")
    rows = (result := load_result(tmp_path / "a.json")).measurements
    assert not any(row.settings.get("wire_dtype") or row.status != "ok" for row in rows)
    ddp, plans = recommendations(result)
    result.complete = False
    assert recommendations(result) == (None, None)
    assert (ddp.default.backend, plan_of(plans.default)) == ("gloo", Plan())
    assert Plan.load(tmp_path / "p.json") == plan_of(plans.best)
    run = gradwire(
        "train", "--model", "own.py:create", "--plan", "p.json", "--iters", 1, cwd=tmp_path
    )
    assert run.returncode == 0, run.stderr


def advice(bucketed, noise):
    def row(strategy, backend, seconds, seed, **more):
        return timed(
            "train",
            backend,
            seconds,
            noise=noise,
            seed=seed,
            strategy=strategy,
            stage="confirmation",
            **more,
        )

    rows = [row("ddp", "gloo", 2, 1), row("ddp", "gloo", 2 * bucketed, 2, bucket_bytes=2**22)]
    rows += [
        row("allreduce", "gradwire", 1, 3),
        row("allreduce", "gradwire", bucketed, 4, bucket_bytes=2**20),
    ]
    return "\n".join(part.plain for part in render_tuning(made(*rows))[3:])


def test_a_bucket_size_is_a_measured_winner_or_no_clear_difference():
    said = advice(0.8, 0.01)
    assert "DistributedDataParallel(module, bucket_cap_mb=4)" in said
    assert "plan=gradwire.Plan(bucket_bytes=1048576)" in said
    for said in (advice(0.95, 0.3), advice(0.99, 0.0001)):
        assert said.count("keep the default") == said.count("not clearly faster") == 2


def test_the_line_of_code_for_ddp_on_our_backend():
    assert change_to(timed("train", "gradwire", 1, strategy="ddp")) == (
        'import gradwire.backend; dist.init_process_group("gradwire")'
    )
