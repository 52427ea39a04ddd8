"""`gradwire allreduce`."""

import time
from pathlib import Path

from gradwire.cli import flags
from gradwire.errors import UsageError
from gradwire.system.imports import for_good
from gradwire.units import parse_dtype, parse_duration, parse_size, parse_sizes

_DEFAULT_SIZES = "1KiB,64KiB,1MiB,16MiB,128MiB"


def allreduce(
    model: flags.Model = None,
    sizes: flags.Sizes = None,
    dtype: flags.Dtype = None,
    bucket_bytes: flags.BucketBytes = None,
    backend: flags.Backends = None,
    mpiexec: flags.Mpiexecs = None,
    ranks: flags.Ranks = 2,
    threads: flags.Threads = None,
    device: flags.Device = flags.DeviceKind.cpu,
    budget: flags.Budget = None,
    iters: flags.Iters = None,
    launches: flags.Launches = 1,
    timeout: flags.Timeout = "120s",
    out: flags.Out = None,
    verbose: flags.Verbose = False,
) -> int:
    """Time the all-reduce of a model's gradients, or of plain sizes, on every backend."""
    started = time.monotonic()
    if model is not None and sizes is not None:
        raise UsageError("--model and --sizes both choose the tensors; give one of them")
    if model is None and bucket_bytes is not None:
        raise UsageError("--bucket-bytes groups a model's tensors; give --model too")
    if budget is not None and iters is not None:
        raise UsageError("--iters runs exactly, so --budget would do nothing; give one of them")
    size_list = flags.parsed("--sizes", _DEFAULT_SIZES if sizes is None else sizes, parse_sizes)
    dtype = flags.optional("--dtype", dtype, parse_dtype)
    bucket = flags.optional("--bucket-bytes", bucket_bytes, parse_size)
    seconds = flags.optional("--budget", budget, parse_duration)
    longest_wait = flags.parsed("--timeout", timeout, parse_duration)
    backends, mpiexecs = flags.listed("--backend", backend), flags.listed("--mpiexec", mpiexec)

    from gradwire.results.files import check_writable

    if out:
        out = out.expanduser()
        check_writable(out, "--out")
        if model and out.resolve() in (Path(model).resolve(), Path(model.split(":")[0]).resolve()):
            raise UsageError(f"--out {out} would replace the model's file; name another")

    with for_good():  # only now, since these load torch
        from gradwire.bench.allreduce import plan_cases
        from gradwire.bench.coordinator import Schedule
        from gradwire.bench.lineup import line_up
        from gradwire.bench.workload import model_workload, sizes_workload
        from gradwire.cli.running import run_and_show
        from gradwire.launch.pool import Launch
        from gradwire.results.schema import Result

    launch = Launch(
        ranks=ranks, timeout=longest_wait, device=device.value, threads=threads, verbose=verbose
    )
    lineup = line_up(launch, backends, mpiexecs)
    if model is None:
        workload = sizes_workload(size_list, dtype)
    else:
        workload = model_workload(model, dtype, bucket)
    cases, measurements = plan_cases(workload, launch, lineup)
    schedule = Schedule.of(started, seconds, iters, launches, len(workload.operations))
    result = Result(complete=False, workload=workload.facts, measurements=measurements)
    return run_and_show(result, cases, schedule, out)
