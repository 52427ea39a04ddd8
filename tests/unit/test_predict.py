"""`gradwire predict`, against arithmetic."""

import re

import pytest
from made_up import GIGABIT, command, linked, made, saved, timed, trained
from test_import import nccl

from gradwire import load_result
from gradwire.predict.fitting import fit_to


@pytest.fixture
def predict(tmp_path):
    def run(flags, *results):
        files = [saved(each, tmp_path / f"{n}.json") for n, each in enumerate(results)]
        given = [word for file in files for word in ("--from", file)]
        status, out, errors = command("predict", *flags.split(), *given, "--out", tmp_path / "p")
        assert status == 0, errors
        rows = load_result(tmp_path / "p").measurements
        assert all(row.predicted and not row.samples for row in rows)
        return {(row.settings["strategy"], row.hosts): row for row in rows}, out

    return run


SLOW = "--params 25e6 --compute-ms 200 --hosts 1,2 --latency 0"


def test_100_mb_over_625_mbit_loses_to_one_host_and_says_what_would_win(predict):
    rows, out = predict(f"{SLOW} --link 625mbit")
    assert min(row.exchange_seconds for (_, hosts), row in rows.items() if hosts == 2) >= 1.2799
    assert rows["ddp", 2].exchange_seconds == pytest.approx(1.28)
    assert rows["ddp", 1].seconds.median == 0.2
    # At best the whole backward pass hides transfer.
    assert 0.2 / 3 + 1.28 <= rows["ddp", 2].seconds.median < 1.48
    link = re.search(r"One host is faster than 2.* faster on a link of at least (\S+) Gbit/s", out)[
        1
    ]
    at, out = predict(f"{SLOW} --link {float(link) * 1.01}gbit")
    assert min(at[key].seconds.median for key in at if key[1] == 2) == pytest.approx(0.4, rel=0.02)
    assert "One host is faster" not in out


def test_the_bytes_of_each_strategy(predict):
    rows, _ = predict("--params 250e6 --hosts 4 --ranks-per-host 8 --link 8gbit --latency 0")
    found = {strategy: row.seconds.median for (strategy, _), row in rows.items()}
    del found["zero"]
    ring = 2 * 31 / 32
    expected = {"ps": 1.5, "allreduce": 1.5, "simple": 48, "ddp": ring, "fsdp": 2 * ring}
    expected["hsdp"] = 1.5
    assert found == pytest.approx(expected)
    assert {row.benchmark for row in rows.values()} == {"exchange"}


def test_state_per_rank(predict):
    rows, _ = predict("--params 7B --dtype bf16 --hosts 8 --ranks-per-host 8 --link 8x400gbit")
    found = {strategy: row.prediction.state_bytes / 7e9 for (strategy, _), row in rows.items()}
    sharded = 4 + 12 / 64
    assert found.pop("hsdp") == 16 / 8
    assert found == pytest.approx(
        {"ddp": 16, "allreduce": 16, "simple": 16, "ps": sharded, "zero": sharded, "fsdp": 16 / 64}
    )


def test_the_compute_for_90_percent_gives_90_percent(predict):
    flags = "--model resnet50 --hosts 64 --link 10gbit --accumulate 4"
    for (strategy, _), row in predict(flags)[0].items():
        compute = row.prediction.needed_compute_seconds
        again = predict(f"{flags} --strategy {strategy} --compute-ms {compute * 1e3}")[0]
        assert 4 * compute / again[strategy, 64].seconds.median == pytest.approx(0.9, abs=0.002)


def test_accumulation_spares_all_but_fsdp_and_a_narrow_wire_spares_only_gradients(predict):
    def transfer(flags):
        rows = predict(f"{SLOW} --link 1gbit {flags}")[0]
        return [rows[name, 2].exchange_seconds for name in ("allreduce", "ps", "fsdp")]

    assert transfer("") == pytest.approx([0.8, 0.8, 1.6])
    assert transfer("--accumulate 4") == pytest.approx([0.8, 0.8, 6.4])
    assert transfer("--wire-dtype bf16") == pytest.approx([0.4, 0.6, 1.6])
    assert transfer("--device cuda") == pytest.approx([0.8, 0.8, 1.2])


@pytest.mark.parametrize("strategy", ["fsdp", "hsdp"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fsdp_overlaps_only_on_gpus(predict, strategy, device):
    flags = f"{SLOW} --link 1gbit --ranks-per-host 2 --strategy {strategy} --device {device}"
    row = predict(flags)[0][strategy, 2]
    assert (row.prediction.exposed_seconds < 0.99 * row.exchange_seconds) == (device == "cuda")


def test_results_give_the_links_share_and_the_compute_and_the_rest_is_marked(predict):
    summed = made(timed("allreduce", "gloo", 1, hosts=2), link_bytes_per_second=GIGABIT)
    alone = made(trained("none", ranks=1))
    rows, out = predict("--hosts 2,4 --strategy ddp --latency 0", summed, alone)
    assert rows["ddp", 2].exchange_seconds == pytest.approx(1, rel=0.01)
    assert rows["ddp", 2].prediction.alone_seconds == pytest.approx(0.111, rel=0.01)
    assert [row.prediction.extrapolated for row in rows.values()] == [[], ["hosts"]]
    assert "* Extrapolated: more hosts" in out
    rows, out = predict("--hosts 2 --strategy ddp --link 10gbit --latency 0", summed, alone)
    assert rows["ddp", 2].exchange_seconds == pytest.approx(0.1, rel=0.01)
    assert (rows["ddp", 2].prediction.extrapolated, "8.00 Gbit/s from" in out) == (["link"], True)


def test_the_doctors_slowest_link_and_an_imported_log_serve_too(predict, tmp_path):
    examined = made(*linked("abc", lambda a, b: GIGABIT / (2 if a == "c" else 1)))
    rows, _ = predict("--params 25e6 --hosts 2 --latency 0", examined)
    assert rows["ddp", 2].seconds.median == pytest.approx(1.6, rel=0.01)
    (tmp_path / "log").write_text(nccl())
    assert command("import", tmp_path / "log", "--out", tmp_path / "i.json")[0] == 0
    rows, _ = predict(
        f"--params 25e8 --hosts 2 --ranks-per-host 2 --latency 0 --from {tmp_path}/i.json"
    )
    assert (rows["ddp", 2].backend, rows["ddp", 2].seconds.median) == (
        "nccl",
        pytest.approx(0.4, rel=0.01),
    )


def test_a_rank_drives_one_port_and_compute_belongs_to_its_device(predict):
    def seconds(flags, *results):
        rows = predict(f"--hosts 2 --strategy allreduce --latency 0 {flags}", *results)[0]
        return rows["allreduce", 2].seconds.median

    assert seconds("--params 25e6 --link 8x1gbit") == pytest.approx(0.8)
    assert seconds("--params 25e6 --link 8x1gbit --ranks-per-host 8") == pytest.approx(0.1)
    gpus = made(timed("allreduce", "nccl", 0.1875, ranks=16, hosts=2))
    assert seconds("--params 25e6", gpus) == pytest.approx(0.1875, rel=0.01)
    assert seconds("--params 25e6 --ranks-per-host 1", gpus) == pytest.approx(0.8, rel=0.01)
    rows, out = predict("--hosts 2", gpus, made(trained("none")))
    assert ({row.benchmark for row in rows.values()}, "so it is not used" in out) == (
        {"exchange"},
        True,
    )


def test_4096_hosts(predict):
    rows, _ = predict(
        "--params 1e12 --hosts 1..4096 --ranks-per-host 8 --link 8x400gbit --compute-ms 900"
    )
    steps = [row.seconds.median for (strategy, _), row in rows.items() if strategy == "ddp"]
    assert (len(steps), steps) == (13, sorted(steps))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--from one.json", "give --link"),
        ("--params 7e9", "give --link"),
        ("--link 1gbit", "give --model, or --params"),
        ("--params 7e9 --model mlp", "give one of them"),
        ("--params 0.5", "like 7e9"),
        ("--params 7e9 --hosts 0", "--hosts"),
        ("--params 7e9 --latency 50", "like 5us"),
        ("--params 7e9 --compute-ms nan", "--compute-ms"),
        ("--params 7e9 --dtype int8", "gradients are not int8"),
        ("--params 7e9 --strategy sgd", "use ps, allreduce"),
        ("--from one.json --out one.json", "would replace the input"),
    ],
)
def test_bad_input(flags, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(
        made(trained("ddp"), trained("none"), timed("allreduce", "gloo", 1)), tmp_path / "one.json"
    )
    status, out, errors = command("predict", *flags.split())
    assert (status, out, said in errors) == (2, "", True), errors


@pytest.mark.parametrize("doubt", [{"groups": 8}, {"guessed": True}])
def test_a_row_that_says_nothing_of_the_link_is_not_fitted(doubt):
    def links(**settings):
        row = timed("allgather", "nccl", 1, hosts=2, **settings)
        row.statistic = "mean_rank"
        return fit_to([made(row)]).links

    assert (len(links()), links(**doubt)) == (1, {})


def test_the_result_counts_the_models_parameters(tmp_path):
    assert (
        command("predict", "--params", "125M", "--link", "1gbit", "--out", tmp_path / "a.json")[0]
        == 0
    )
    assert load_result(tmp_path / "a.json").workload["parameters"] == 125_000_000


LLM = "--params 7e9 --dtype bf16 --device cuda --ranks-per-host 8 --latency 0"


def test_tokens_give_the_compute_of_a_step(predict):
    flags = f"{LLM} --hosts 1 --tokens-per-step 8192 --peak-flops 312TFLOPS --utilization 50%"
    for accumulate in (1, 4):
        rows, out = predict(f"{flags} --accumulate {accumulate}")
        assert rows["ddp", 1].seconds.median == pytest.approx(6 * 7e9 * 8192 / 156e12)
    assert "Each rank's 8,192 tokens take 2.21 s a step" in out
    assert (
        "both --tokens-per-step and --peak-flops"
        in command("predict", *LLM.split(), "--peak-flops", "1e15")[2]
    )


def test_hybrid_sharding_divides_the_state_in_a_host_and_crosses_once(predict):
    rows, _ = predict(f"{LLM} --hosts 4 --link 8gbit --accumulate 3")
    assert rows["hsdp", 4].prediction.state_bytes == 16 * 7e9 / 8
    assert rows["hsdp", 4].exchange_seconds == pytest.approx(14 * 2 * 3 / 4)


def test_a_plan_that_does_not_fit_is_marked_and_never_chosen(predict):
    flags = f"{LLM} --hosts 1,2 --link 100gbit --compute-ms 20000"
    assert "Recommendation: on 2 hosts, use ddp." in predict(flags)[1]
    rows, out = predict(f"{flags} --memory 20GB")
    assert {name for (name, hosts), row in rows.items() if row.prediction.fits} == {"fsdp", "hsdp"}
    assert "ddp * does not fit 112.0 GB" in out
    assert "Recommendation: on 2 hosts, use hsdp." in out.splitlines()[-1]
    assert "No plan fits on 2 hosts: the smallest has 7.0 GB" in predict(f"{flags} --memory 1GB")[1]


def test_memory_decides_where_there_is_nothing_to_time(predict):
    assert "on 1 host, use fsdp" in predict(f"{LLM} --hosts 1 --memory 20GB")[1]
    assert "No plan fits" in predict(f"{LLM} --hosts 1 --memory 1GB")[1]


def test_ddp_has_a_row_with_the_wire_type_beside_the_stock_one(tmp_path):
    flags = "--params 25e6 --hosts 2 --link 1gbit --latency 0 --strategy ddp --wire-dtype bf16"
    _, out, _ = command("predict", *flags.split(), "--out", tmp_path / "p")
    rows = load_result(tmp_path / "p").measurements
    assert {row.settings.get("wire_dtype"): row.seconds.median for row in rows} == pytest.approx(
        {None: 0.8, "bfloat16": 0.4}
    )
    assert "use ddp with bfloat16 on the wire, which is lossy" in out


def test_the_accumulation_for_90_percent_is_the_least_that_reaches_it(predict):
    flags = f"{SLOW} --link 1gbit --strategy ddp"
    needed = int(re.search(r"accumulate (\d+) micro-batches", predict(flags)[1])[1])
    for count, reaches in ((needed, True), (needed - 1, False)):
        row = predict(f"{flags} --accumulate {count}")[0]["ddp", 2]
        assert (row.prediction.alone_seconds / row.seconds.median >= 0.9) == reaches
    assert "No accumulation gives it" in predict(f"{SLOW} --link 1gbit --strategy fsdp")[1]
