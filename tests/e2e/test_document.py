"""`gradwire report`: the page in a real browser, Markdown and CSV."""

import csv
import json
import os
import shutil

import msgspec
import pytest
import system_packages
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import command, everything, linked, made, saved, timed, trained
from markdown_it import MarkdownIt
from selenium import webdriver
from support import gradwire
from test_import import nccl
from test_results import SMALLEST

from gradwire.render.svg import COLOURS

NASTY = [
    "<img src=x onerror=alert(1)>",
    "</svg><script>document.title=1</script>",
    "=cmd|' /C calc'!A0",
    "[a](b) *c* `d` $\\e$ &lt;",
    "_a\nb\x1b[2J\ud800 模型",
]


@pytest.fixture(scope="module")
def browser():
    assert "chromium" not in system_packages.missing(), "run `make setup`, which fetches Chromium"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "disable-background-networking",
    ):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver named, Selenium fetches none.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as chrome:
        yield chrome


def written(suffix, *files):
    out = files[0].with_name(f"report{suffix}")
    status, _, errors = command("report", *files, "--out", out)
    assert (status, errors) == (0, "")
    return out


def found(browser, selector, value="e.textContent"):
    return browser.execute_script(
        f"return [...document.querySelectorAll(`{selector}`)].map(e => {value})"
    )


def test_the_page_opens_offline_with_findings_first_and_fits_a_phone(browser, tmp_path):
    browser.get(written(".html", saved(everything(), tmp_path / "a.json")).as_uri())
    assert found(browser, "h2")[0] == "Findings"
    assert found(browser, "#findings li")[0].startswith("c has a slow link")
    assert [title.rpartition(": ")[2] for title in found(browser, "figcaption")] == [
        *["bandwidth against size", "latency against size"] * 2,
        "remote overhead against batch",
        "time for a step",
        "a step's parts, as the mean over ranks",
        "scaling",
        "Host to host",
    ]
    drawn = found(browser, "svg", "e.outerHTML")
    assert all(COLOURS["gloo"] in svg and COLOURS["gradwire"] in svg for svg in drawn[:6])
    assert all(" limit<" in svg and "1 KiB" in svg for svg in drawn[:4])
    for width in (1400, 360):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        assert found(browser, "html", "e.scrollWidth <= e.clientWidth") == [True]
        assert min(found(browser, "svg", "e.getBoundingClientRect().width")) > 300
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


@pytest.fixture
def nasty(tmp_path):
    rows = [timed("allreduce", name, 1, size=n, model=name) for name in NASTY[::2] for n in (1, 2)]
    rows += [timed(NASTY[1], "a", 1, **{NASTY[2]: NASTY[2]}), trained(NASTY[3]), *linked(NASTY)]
    (path := tmp_path / "<b>.json").write_text(json.dumps(msgspec.to_builtins(made(*rows))))
    return path


def test_names_stay_text_on_the_page(browser, nasty):
    browser.get(written(".html", nasty).as_uri())
    assert found(browser, "img, script, b, a") == []
    assert browser.title == "Gradwire report: <b>.json"
    assert set(NASTY[:4]) <= set(found(browser, "td"))
    assert f" {NASTY[0]}" in found(browser, "svg text")


def test_names_stay_text_in_markdown(nasty):
    tokens = MarkdownIt().enable("table").parse(written(".md", nasty).read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {*NASTY[:4], "_a\\nb\\x1b[2J\\ud800 模型"} <= {child.content for child in inline}
    assert "html_block" not in {token.type for token in tokens}


def test_names_stay_text_in_csv_and_on_the_terminal(nasty):
    with written(".csv", nasty).open(newline="") as file:
        lines = [*csv.DictReader(file)]
    assert (lines[0]["backend"], lines[2]["backend"]) == (NASTY[0], f"'{NASTY[2]}")
    assert lines[0]["complete"] == "True"
    assert float(lines[1]["bytes_per_second"]) == pytest.approx(2, rel=0.01)
    assert not any(cell.startswith("=") for line in lines for cell in (*line, *line.values()))
    assert "\x1b" not in command("compare", nasty, nasty)[1]


def test_measured_imported_predicted_and_bare_files_share_a_report(tmp_path):
    (tmp_path / "log").write_text(nccl())
    (tmp_path / "bare.json").write_text(json.dumps(SMALLEST).replace("mean_rank", "slowest_rank"))
    command("import", tmp_path / "log", "--link", "400gbit", "--out", tmp_path / "i.json")
    flags = "--params 1e9 --link 1gbit --compute-ms 50 --strategy ps --out"
    command("predict", *flags.split(), tmp_path / "p.json")
    assert command("report", *(tmp_path / f"{name}.json" for name in ("i", "p", "bare")))[0] == 0
    page = (tmp_path / "i.html").read_text()
    for said in ("the link, i.json", "predicted, p.json", "One host is faster", "76.0 ms"):
        assert said in page
    assert str(tmp_path) not in page


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("a.json --out a.pdf", "end it in .html"),
        ("absent.json", "No such file"),
        ("cut.json", "may be truncated"),
        ("new.json", "upgrade gradwire"),
        ("huge.json", "larger than 256 MiB"),
        ("a.html", "would replace the input"),
    ],
)
def test_bad_files_are_refused(flags, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = json.dumps(SMALLEST)
    files = {"a.json": text, "a.html": text, "cut.json": text[:99], "new.json": '{"format": 2}'}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with (tmp_path / "huge.json").open("w") as file:
        file.truncate(2**40)
    status, out, errors = command("report", *flags.split())
    assert (status, out, said in errors) == (2, "", True), errors
    assert len([*tmp_path.iterdir()]) == 5


def _places(node):
    for key in node if isinstance(node, dict) else range(min(len(node), 99)):
        yield node, key
        if isinstance(node[key], dict | list) and "samples" not in str(key):
            yield from _places(node[key])


SAMPLE = json.dumps(msgspec.to_builtins(made(*everything().measurements[::3])))
ODD = [None, 0, -1, 1e-300, 1e300, 10**30, "", "x", [], [[]], [[[]]], {}, True, "failed", "drop it"]


@settings(max_examples=100)
@given(st.data())
def test_a_result_with_any_field_changed_is_reported_or_refused(tmp_path_factory, data):
    content, folder = json.loads(SAMPLE), tmp_path_factory.getbasetemp()
    for _ in range(2):
        places = [*_places(content)]
        node, key = places[data.draw(st.integers(0, len(places) - 1))]
        node[key] = json.loads(json.dumps(data.draw(st.sampled_from(ODD))))
        if node[key] == "drop it":
            del node[key]
    (path := folder / "odd.json").write_text(json.dumps(content))
    assert command("report", path, "--out", folder / "odd.md")[0] in (0, 2)
    assert command("compare", path, path)[0] in (0, 2)
    assert command("predict", "--from", path, "--hosts", 2, "--strategy", "ddp")[0] in (0, 2)


@pytest.mark.parametrize(
    "flags", ["report a.json", "compare a.json a.json", "import log", "predict --from a.json"]
)
def test_commands_that_read_files_do_not_load_torch(flags, tmp_path):
    saved(made(timed("allreduce", "gloo", 1, hosts=2, model="m")), tmp_path / "a.json")
    (tmp_path / "log").write_text(nccl())
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    run = gradwire(*flags.split(), cold=True, cwd=tmp_path, env=env)
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert (run.returncode, "typer" in loaded, "torch" in loaded) == (0, True, False)
