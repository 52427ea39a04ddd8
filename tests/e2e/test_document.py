"""Tests `gradwire report`: the page in a real browser, Markdown and CSV."""

import csv
import json
import os
import shutil
from itertools import combinations
from pathlib import Path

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

from gradwire.render.charts import Bars, Lines, Matrix, Point, Series
from gradwire.render.palette import COLOURS
from gradwire.render.svg import MOST_SERIES, draw

TESTS = Path(__file__).parents[1]
SAVED_RESULTS = sorted([*TESTS.glob("snapshots/inputs/*.json"), *TESTS.glob("released/result-*")])
HOSTILE_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</svg><script>document.title=1</script>",
    "=cmd|' /C calc'!A0",
    "[a](b) *c* `d` $\\e$ &lt;",
    "_a\nb\x1b[2J\ud800 模型",
]


@pytest.fixture(scope="module")
def browser():
    """Starts a headless Chromium that cannot resolve any host."""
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


def write_report(suffix, *files):
    """Runs `gradwire report` on the files, and returns the path of the report."""
    out = files[0].with_name(f"report{suffix}")
    status, _, errors = command("report", *files, "--out", out)
    assert (status, errors) == (0, "")
    return out


def query(browser, selector, value="e.textContent"):
    """Returns the JavaScript expression `value` for each element `e` that matches."""
    return browser.execute_script(
        f"return [...document.querySelectorAll(`{selector}`)].map(e => {value})"
    )


def set_width(browser, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def test_the_page_opens_offline_with_findings_first_and_fits_a_phone(browser, tmp_path):
    browser.get(write_report(".html", saved(everything(), tmp_path / "a.json")).as_uri())
    assert query(browser, "h2")[0] == "Findings"
    assert query(browser, "#findings li")[0].startswith("c has a slow link")
    assert [title.rpartition(": ")[2] for title in query(browser, "figcaption")] == [
        *["bandwidth against size", "latency against size"] * 2,
        "cost of fetching the weights",
        "time for a step",
        "where a step's time goes, averaged over ranks",
        "scaling",
        "Host to host",
    ]
    drawn = query(browser, "svg", "e.outerHTML")
    assert all(COLOURS["gloo"] in svg and COLOURS["gradwire"] in svg for svg in drawn[:6])
    assert all(">limit<" in svg and "1 KiB" in svg for svg in drawn[:4])
    for width in (1400, 360):
        set_width(browser, width)
        assert query(browser, "html", "e.scrollWidth <= e.clientWidth") == [True]
        assert min(query(browser, "svg", "e.getBoundingClientRect().width")) > 300
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def long_names(tmp_path_factory):
    """Returns a result with full charts, whose names are long, wide or have nowhere to break."""
    names = ["W" * 70, "_" + "a long name " * 25 + "ends", "模型" * 20, "gradwire", "limit"]
    names += [f"backend {n}" for n in range(MOST_SERIES - len(names))]
    rows = [
        timed("transfer", name, (1 + n) * size / 1e9, size=size)
        for n, name in enumerate(names)
        for size in (1000, 2**10, 814_100, 2**20, 2**29, 2**30)
    ]
    rows += [timed("allreduce", name, 1 + n) for n, name in enumerate(names)]
    rows += [trained(name, ranks=ranks) for name in names[:6] for ranks in (2, 4)]
    hosts = [f"ip-10-0-0-{n}.us-west-2.compute.internal" for n in range(8)]
    result = made(*rows, *linked(hosts, lambda a, b: 4.8e7 if hosts[0] in (a, b) else 2.4e8))
    return saved(result, tmp_path_factory.mktemp("long") / "long.json")


@pytest.fixture(scope="module", params=["saved results", "long names", "prediction"])
def page(request, tmp_path_factory, long_names):
    """Returns the address of a report whose charts are hard to lay out."""
    out = tmp_path_factory.mktemp("page") / "page.html"
    files = SAVED_RESULTS if request.param == "saved results" else [long_names]
    if request.param == "prediction":
        files = [out.with_suffix(".json")]
        command("predict", "--params", 1e9, "--link", "10gbit", "--compute-ms", 50, "--out", *files)
    assert command("report", *files, "--out", out)[0] == 0
    return out.as_uri()


def overlap(a, b):
    """Returns by how many pixels two boxes overlap, in the direction in which it is less."""
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]))


def assert_labels_are_readable(browser):
    """Checks that each text lies inside its chart, and clear of the other texts."""
    texts = "[...e.querySelectorAll('text')].map(t => [t.textContent, t.getBoundingClientRect()])"
    charts = query(browser, "svg", f"[e.getBoundingClientRect(), {texts}]")
    assert charts
    for frame, labels in charts:
        for text, box in labels:
            assert frame["left"] <= box["left"] < box["right"] <= frame["right"], text
            assert frame["top"] <= box["top"] < box["bottom"] <= frame["bottom"], text
        # A box is a little taller than its letters, so those of a wrapped label's lines may touch.
        assert not [(a[0], b[0]) for a, b in combinations(labels, 2) if overlap(a[1], b[1]) > 2]


@pytest.mark.parametrize("width", [400, 1400])
def test_no_label_is_cut_or_covered(browser, page, width):
    set_width(browser, width)
    browser.get(page)
    assert_labels_are_readable(browser)
    assert not [text for text in query(browser, "svg text") if "…" in text or "..." in text]


@pytest.mark.parametrize("width", [400, 1400])
def test_the_series_of_a_chart_differ_in_colour(browser, page, width):
    set_width(browser, width)
    browser.get(page)

    def paints(selector, paint):
        return f"[...e.querySelectorAll('{selector}')].map(p => getComputedStyle(p).{paint})"

    lines = paints("[id^=legend] > [id^=line2d] > path", "stroke")
    parts = paints("[id^=legend] > [id^=patch] > path", "fill")
    bars = paints("[id^=axes] > [id^=patch] > path[clip-path]", "fill")
    charts = query(
        browser, "figure", f"[e.firstElementChild.textContent, {lines}, {parts}, {bars}]"
    )
    for title, line_colours, part_colours, bar_colours in charts:
        colours = line_colours + (part_colours or bar_colours)
        # A heat map has a scale in place of series.
        assert colours or title.startswith(("Host to host", "How long the others waited"))
        assert len(set(colours)) == len(colours), title


def test_a_wrapped_label_keeps_all_its_characters(browser, long_names):
    browser.get(write_report(".html", long_names).as_uri())
    charts = query(browser, "svg", "e.textContent.replace(/\\s/g, '')")
    for name in ("W" * 70, "_" + "alongname" * 25 + "ends", "模型" * 20):
        assert all(name in text for text in charts[:-1])
    assert "ip-10-0-0-7.us-west-2.compute.internal" in charts[-1]


def test_absurd_names_and_many_series_make_charts_of_bounded_size(browser, tmp_path):
    names = [f"{n}{'x' * 10**5}" for n in range(2 * MOST_SERIES)]
    series = [Series(name, "gloo", [Point(1, 1), Point(2, 2)]) for name in names]
    charts = [
        Lines("", ("size", "bytes"), ("time", "seconds"), series),
        Bars("", series),
        Matrix("", dict.fromkeys(combinations(names, 2), 1e9)),
    ]
    (path := tmp_path / "page.html").write_text("".join(map(draw, charts)), encoding="utf-8-sig")
    assert path.stat().st_size < 10**6
    browser.get(path.as_uri())
    assert_labels_are_readable(browser)
    assert max(query(browser, "svg", "e.height.baseVal.value / e.width.baseVal.value")) < 20


@pytest.fixture
def hostile_result(tmp_path):
    """Returns a result whose names are markup, formulas and control characters."""
    rows = [
        timed("allreduce", name, 1, size=n, model=name)
        for name in HOSTILE_NAMES[::2]
        for n in (1, 2)
    ]
    rows += [
        timed(HOSTILE_NAMES[1], "a", 1, **{HOSTILE_NAMES[2]: HOSTILE_NAMES[2]}),
        trained(HOSTILE_NAMES[3]),
        *linked(HOSTILE_NAMES),
    ]
    (path := tmp_path / "<b>.json").write_text(json.dumps(msgspec.to_builtins(made(*rows))))
    return path


def test_names_stay_text_on_the_page(browser, hostile_result):
    browser.get(write_report(".html", hostile_result).as_uri())
    assert query(browser, "img, script, b, a") == []
    assert browser.title == "Gradwire report: <b>.json"
    assert set(HOSTILE_NAMES[:4]) <= set(query(browser, "td"))
    assert HOSTILE_NAMES[0] in query(browser, "svg text")


def test_names_stay_text_in_markdown(hostile_result):
    tokens = MarkdownIt().enable("table").parse(write_report(".md", hostile_result).read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {*HOSTILE_NAMES[:4], "_a\\nb\\x1b[2J\\ud800 模型"} <= {child.content for child in inline}
    assert "html_block" not in {token.type for token in tokens}


def test_names_stay_text_in_csv_and_on_the_terminal(hostile_result):
    with write_report(".csv", hostile_result).open(newline="") as file:
        lines = [*csv.DictReader(file)]
    assert (lines[0]["backend"], lines[2]["backend"]) == (HOSTILE_NAMES[0], f"'{HOSTILE_NAMES[2]}")
    assert lines[0]["complete"] == "True"
    assert float(lines[1]["bytes_per_second"]) == pytest.approx(2, rel=0.01)
    assert not any(cell.startswith("=") for line in lines for cell in (*line, *line.values()))
    assert "\x1b" not in command("compare", hostile_result, hostile_result)[1]


def test_measured_imported_predicted_and_bare_files_share_a_report(tmp_path):
    (tmp_path / "log").write_text(nccl())
    (tmp_path / "bare.json").write_text(json.dumps(SMALLEST).replace("mean_rank", "slowest_rank"))
    command("import", tmp_path / "log", "--link", "400gbit", "--out", tmp_path / "i.json")
    flags = "--params 1e9 --link 1gbit --compute-ms 50 --strategy ps --out"
    command("predict", *flags.split(), tmp_path / "p.json")
    assert command("report", *(tmp_path / f"{name}.json" for name in ("i", "p", "bare")))[0] == 0
    page = (tmp_path / "i.html").read_text()
    for expected in ("the link, i.json", "predicted, p.json", "One host is faster", "76.0 ms"):
        assert expected in page
    assert str(tmp_path) not in page


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("a.json --out a.pdf", "end it in .html"),
        ("absent.json", "No such file"),
        ("cut.json", "may be truncated"),
        ("new.json", "upgrade gradwire"),
        ("huge.json", "larger than 256 MiB"),
        ("a.html", "would replace the input"),
    ],
)
def test_bad_files_are_refused(flags, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = json.dumps(SMALLEST)
    files = {"a.json": text, "a.html": text, "cut.json": text[:99], "new.json": '{"format": 2}'}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with (tmp_path / "huge.json").open("w") as file:
        file.truncate(2**40)
    status, out, errors = command("report", *flags.split())
    assert (status, out, expected in errors) == (2, "", True), errors
    assert len([*tmp_path.iterdir()]) == 5


def json_fields(node):
    """Yields the container and key of each value in nested JSON, but not of single samples."""
    for key in node if isinstance(node, dict) else range(min(len(node), 99)):
        yield node, key
        if isinstance(node[key], dict | list) and "samples" not in str(key):
            yield from json_fields(node[key])


SAMPLE = json.dumps(msgspec.to_builtins(made(*everything().measurements[::3])))
ODD_VALUES = [
    None,
    0,
    -1,
    1e-300,
    1e300,
    10**30,
    "",
    "x",
    [],
    [[]],
    [[[]]],
    {},
    True,
    "failed",
    "drop it",
]


@settings(max_examples=100)
@given(st.data())
def test_a_result_with_any_field_changed_is_reported_or_refused(tmp_path_factory, data):
    content, folder = json.loads(SAMPLE), tmp_path_factory.getbasetemp()
    for _ in range(2):
        fields = [*json_fields(content)]
        node, key = fields[data.draw(st.integers(0, len(fields) - 1))]
        node[key] = json.loads(json.dumps(data.draw(st.sampled_from(ODD_VALUES))))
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
