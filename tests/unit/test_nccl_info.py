"""Tests `import` on made-up logs, with the lines that NCCL prints under NCCL_DEBUG=INFO."""

import gzip

import pytest
from made_traces import imported, named
from made_up import command
from test_import import nccl

from gradwire.importers import files


def host_lines(host, network="IB", version="2.27.3+cuda12.9", devices=2, direct="/GDRDMA"):
    """Returns what the two ranks of host number `host` print, in a job of three hosts."""
    lines = []
    for gpu in (0, 1):
        rank, listed = 2 * host + gpu, " ".join(f"[{n}]mlx5_{n}:1/IB" for n in range(devices))
        messages = [
            "cudaDriverVersion 12040",
            f"NCCL version {version}",
            f"NET/IB : Using {listed} [RO]; OOB eth0:10.0.0.{host}<0>"
            if network == "IB"
            else "NET/IB : No device found.",
            f"Using network {network}",
            f"ncclCommInitRankConfig comm 0x5a rank {rank} nranks 6 cudaDev {gpu} - Init COMPLETE",
            f"ncclCommSplit comm 0x6b rank {gpu} nranks 2 cudaDev {gpu} - Init COMPLETE",
            f"Channel 00/0 : {rank}[{gpu}] -> {rank ^ 1}[{1 - gpu}] via P2P/CUMEM/read",
            f"Channel 01/0 : {rank}[{gpu}] -> {(rank + 2) % 6}[0] [send] via "
            f"NET/{network}/{gpu}{direct}",
        ]
        lines += [
            f"node{host}:{100 + gpu}:{200 + gpu} [{gpu}] NCCL INFO {each}" for each in messages
        ]
    return lines


def warning(host, gpu, text, time=""):
    return (
        f"\n{time and f'[2026-01-01 {time}] '}node{host}:{100 + gpu}:300 [{gpu}] misc/socket.cc:49 "
        f"NCCL WARN {text}"
    )


HEALTHY = [*host_lines(0), "epoch 1: Test accuracy 0.9", *host_lines(1), *host_lines(2)]


def import_lines(folder, lines, status=0):
    (folder / "job.log").write_text("\n".join(lines))
    return imported(folder, folder / "job.log", status=status)


def test_a_healthy_log_gives_ranks_hosts_versions_and_transports(tmp_path):
    result, out = import_lines(tmp_path, HEALTHY)
    assert result.findings == []
    assert "NCCL 2.27.3+cuda12.9 log: 6 ranks on 3 hosts" in out
    assert "node0, node1 and node2 P2P/CUMEM NET/IB/GDRDMA mlx5_0, mlx5_1 12.4 2" in out
    assert "NCCL printed no warnings." in out
    for suffix in ("html", "md", "csv"):
        assert (
            command("report", tmp_path / ".result.json", "--out", tmp_path / f"a.{suffix}")[0] == 0
        )
    assert "NET/IB/GDRDMA" in (tmp_path / "a.html").read_text()


FORMS = {
    "Windows": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "tagged": lambda lines: "\n".join(f"[1,0]<stdout>:{each}" for each in lines).encode(),
    "timed and coloured": lambda lines: "\n".join(
        f"2026-01-01T10:00:00Z 0: \x1b[36m{each}\x1b[0m" for each in lines
    ).encode(),
    "after a progress bar": lambda lines: "\n".join(f" 5%|#\r{each}" for each in lines).encode(),
    "joined to unfinished lines": lambda lines: "\n".join(
        "loss 0.53" * (number % 7 == 0) + each for number, each in enumerate(lines)
    ).encode(),
    "after a line of JSON": lambda lines: "\n".join(['{"entries": 1}', *lines]).encode(),
    "gzipped": lambda lines: gzip.compress("\n".join(lines).encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same(tmp_path, form):
    expected = import_lines(tmp_path, HEALTHY)[1]
    (tmp_path / "other").write_bytes(FORMS[form](HEALTHY))
    assert imported(tmp_path, tmp_path / "other")[1] == expected


def test_a_folder_with_a_log_for_each_host_is_one_job(tmp_path):
    expected = import_lines(tmp_path, HEALTHY)[1]
    (tmp_path / "logs").mkdir()
    for host in range(3):
        (tmp_path / f"logs/nccl.node{2 - host}").write_text(
            "pip\n" * 10**5 + "\n".join(host_lines(2 - host))
        )
    assert imported(tmp_path, tmp_path / "logs")[1] == expected


def test_a_log_too_large_for_tables_still_gives_nccls_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_LOG_BYTES", 1000)
    out = import_lines(tmp_path, HEALTHY)[1]
    assert "6 ranks on 3 hosts" in out
    assert "only NCCL's own lines were read" in out


def test_a_benchmarks_table_and_nccls_lines_are_both_shown(tmp_path):
    result, out = import_lines(tmp_path, [*HEALTHY, nccl()])
    assert result.measurements
    assert "Imported allreduce" in out
    assert "6 ranks on 3 hosts" in out


def test_a_fall_back_to_sockets_is_flagged_even_in_one_hosts_log(tmp_path):
    result, out = import_lines(tmp_path, host_lines(1, "Socket", direct=""))
    assert named(result) == [("slow-link", [])]
    assert "6 ranks, of which 2 are in the log" in out
    assert "NCCL uses sockets between these hosts. Its log says `NET/IB : No device found`." in out


def test_sockets_are_no_fault_on_one_host(tmp_path):
    lines = [
        each for each in host_lines(0, "Socket") if "nranks 6" not in each and "via NET" not in each
    ]
    assert import_lines(tmp_path, lines)[0].findings == []


@pytest.mark.parametrize(
    ("odd", "kind", "words"),
    [
        (
            {"version": "2.21.5"},
            "different-versions",
            "2.21.5 on node1; 2.27.3+cuda12.9 on node0 and node2",
        ),
        ({"devices": 1}, "hosts-differ", "network devices differs between hosts: 1 on node1; 2 on"),
        (
            {"direct": ""},
            "hosts-differ",
            "GPUDirect RDMA differs between hosts: off on node1; on on",
        ),
    ],
)
def test_a_host_that_differs_is_named(tmp_path, odd, kind, words):
    result, out = import_lines(tmp_path, [*host_lines(0), *host_lines(1, **odd), *host_lines(2)])
    assert named(result) == [(kind, [])]
    assert words in out


def test_the_warning_that_caused_the_others_is_found_behind_them(tmp_path):
    warnings = [
        warning(0, 0, "Failed to open libibverbs.so[.1]"),
        warning(0, 1, "socketProgress: Connection closed by remote peer node2<4>"),
        warning(2, 1, "Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)"),
        warning(1, 1, "socketProgress: Connection closed by remote peer node2<5>"),
        "torch.distributed.DistBackendError: NCCL error",
    ]
    result, out = import_lines(tmp_path, HEALTHY + warnings, status=1)
    assert named(result) == [("incomplete-run", []), ("nccl-warning", [5])]
    assert "from node2, GPU 1 (rank 5): `Error while creating shared memory" in out
    assert "The other 2 warnings may follow from it. Give the container more shared memory" in out


def test_warnings_with_times_are_ordered_by_them(tmp_path):
    warnings = [
        warning(0, 0, "Cuda failure 999", "10:00:09"),
        warning(1, 0, "Duplicate GPU detected", "10:00:01"),
    ]
    assert named(import_lines(tmp_path, HEALTHY + warnings)[0]) == [("nccl-warning", [2])]


def test_a_warning_of_healthy_jobs_is_only_a_remark_and_stays_text(tmp_path):
    result, out = import_lines(
        tmp_path, [*HEALTHY, warning(0, 0, "Failed to open libibverbs \x07[red]")]
    )
    assert [each.severity for each in result.findings] == ["info"]
    assert "\\x07[red]" in out


def test_a_flushed_transfer_does_not_hide_the_error_that_caused_it(tmp_path):
    text = "NET/IB : Got completion from peer 10.0.0.1<4> with error {}, opcode 0"
    result, out = import_lines(
        tmp_path, [*HEALTHY, warning(0, 0, text.format(5)), warning(1, 1, text.format(12))]
    )
    assert (named(result), "Check the ports" in out) == ([("nccl-warning", [3])], True)


@pytest.mark.parametrize(
    ("start", "ranks"), [("node1:100:7 [0] int create(plugin_t**, int):208 ", [2]), ("", [])]
)
def test_no_warning_is_dropped_for_how_its_line_begins(tmp_path, start, ranks):
    result, _ = import_lines(tmp_path, [*HEALTHY, f"{start}NCCL WARN NET/OFI Request failed"])
    assert named(result) == [("nccl-warning", ranks)]


def test_hosts_that_share_nvlink_do_not_use_their_sockets(tmp_path):
    lines = [each for host in range(3) for each in host_lines(host, "Socket", direct="")]
    result, out = import_lines(
        tmp_path, [each.replace("NET/Socket", "P2P/MNNVL") for each in lines]
    )
    assert (result.findings, "P2P/CUMEM P2P/MNNVL" in out) == ([], True)


def test_gpus_of_one_process_use_p2p_too(tmp_path):
    own = [line.replace("P2P/CUMEM", "P2P/direct pointer") for line in host_lines(2)]
    result, out = import_lines(tmp_path, [*host_lines(0), *host_lines(1), *own])
    assert named(result) == []
    assert "node2 P2P/direct pointer NET/IB/GDRDMA" in out


def test_p2p_through_a_third_gpu_is_one_transport_whichever_gpu_that_is(tmp_path):
    opening = "node0:100:200 [0] NCCL INFO Channel 00/1 : 0[0] -> 5[5] via P2P/indirect"
    indirect = [f"{opening}/{rank}[{rank:x}b000]/read" for rank in range(16)]
    result, out = import_lines(tmp_path, [*indirect, *HEALTHY])
    assert named(result) == []
    assert "node0 P2P/CUMEM, P2P/indirect NET/IB/GDRDMA" in out
