"""Checks, word for word, what `report`, `compare`, `predict` and `import` print for stored inputs.

After changing the output on purpose, run this file with UPDATE_SNAPSHOTS=1 and read the diff.
"""

import html
import os
import re
import shutil

import pytest
from made_up import command
from support import ROOT

SNAPSHOTS = ROOT / "tests/snapshots"
RESULTS = [*SNAPSHOTS.glob("inputs/*.json"), *ROOT.glob("tests/released/result-*.json")]
LOGS = sorted(ROOT.glob("tests/logs/*.log"))

COMMANDS = {
    "import": [f"import {log.name} {link}" for log in LOGS for link in ("", "--link 8x400gbit")],
    "compare": [
        "compare allreduce.json allreduce-slower.json",
        "compare allreduce.json allreduce-slower.json --fail-slower 10%",
        "compare allreduce.json allreduce.json --fail-slower 10%",
        "compare train.json train-own.json",
        "compare tune.json tune.json",
        "compare result-1-survey.json survey.json",
        "compare result-1-imported.json result-1-imported.json",
    ],
    "predict": [
        "predict --params 7B --link 8x400gbit --ranks-per-host 8 --device cuda --compute-ms 900",
        "predict --params 125M --link 1gbit --hosts 1,2,8 --compute-ms 50 --wire-dtype bfloat16",
        "predict --params 125M --link 10gbit --hosts 2,64 --accumulate 4 --bucket-bytes 4MiB",
        "predict --from survey.json --hosts 1,2,8 --link 200mbit",
        "predict --from train.json,allreduce.json --hosts 2,4",
        "predict --from result-1-imported.json --model tfcnn:resnet50 --hosts 2,16 --link 100gbit",
    ],
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_the_inputs(tmp_path, monkeypatch):
    for file in (*RESULTS, *LOGS):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_matches(name, text):
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / name).write_text(text)
    assert text == (SNAPSHOTS / name).read_text()


@pytest.mark.parametrize("name", COMMANDS)
def test_what_a_command_prints(name):
    transcript = []
    for line in COMMANDS[name]:
        status, out, errors = command(*line.split())
        transcript.append(f"$ gradwire {line.strip()}\n{out}\n{errors}[exit status {status}]\n")
    assert_matches(f"{name}.txt", "\n".join(transcript))


@pytest.mark.parametrize("result", RESULTS, ids=lambda path: path.stem)
def test_a_report_in_markdown(result, tmp_path):
    assert command("report", result.name, "--out", "report.md")[0] == 0
    assert_matches(f"report-{result.stem}.md", (tmp_path / "report.md").read_text())


def test_a_report_in_csv(tmp_path):
    assert command("report", *sorted(each.name for each in RESULTS), "--out", "report.csv")[0] == 0
    # The last digits of a division may differ between machines.
    text = re.sub(
        r"\d+\.\d+", lambda x: f"{float(x[0]):.6g}", (tmp_path / "report.csv").read_text()
    )
    assert_matches("report.csv", text)


@pytest.mark.slow
def test_the_charts_of_a_report(tmp_path):
    assert command("report", *sorted(each.name for each in RESULTS), "--out", "page.html")[0] == 0
    titles = re.findall("<figcaption>(.*)</figcaption>", (tmp_path / "page.html").read_text())
    assert_matches("charts.txt", "".join(html.unescape(title) + "\n" for title in titles))
