"""Starts a process for each further device. The calling process is rank 0.

So a notebook keeps its progress bar and its errors, and a signal reaches the process that saves and mirrors, with no
launcher above it that would kill it 30 seconds later. Run as a module under torchrun, this file is the start-up check.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from minibert.backend.device import is_sm80_or_newer
from minibert.console import print_notice
from minibert.errors import RunError, UserError
from minibert.training.distributed import World, join_torchrun, open_process_group

STARTUP_TIMEOUT = 180  # seconds
# With fewer tokens per GPU, exchanging the gradient is estimated to take as long as the second GPU saves.
MIN_STEP_TOKENS = 1024
MIN_STEP_TOKENS_SM80 = 8192
CHECK_COMMAND = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
WORKER_COMMAND = ("-c", "from minibert.training.launcher import run_worker; run_worker()")


def count_gpus(device: str) -> int:
    """Return how many GPUs the value of `--device` allows."""
    return torch.cuda.device_count() if device in ("auto", "cuda") else int(device.startswith("cuda"))


def choose_process_count(devices: int | str, device: str, estimate_step_tokens: Callable[[], float]) -> int:
    """Return the number of processes for the values of `--devices` and `--device`."""
    gpu_count = count_gpus(device)
    if isinstance(devices, int):
        if 0 < gpu_count < devices:
            raise UserError(f"--devices is {devices}, but --device {device} gives only {gpu_count} GPUs; lower it")
        return devices
    if gpu_count < 2:
        return 1
    step_tokens = estimate_step_tokens()
    min_tokens = MIN_STEP_TOKENS_SM80 if is_sm80_or_newer(torch.device("cuda")) else MIN_STEP_TOKENS
    count = min(max(int(step_tokens // min_tokens), 1), gpu_count)
    if count < gpu_count:
        print_notice(
            f"Using {count} of {gpu_count} GPUs, because a step has only about {step_tokens:,.0f} tokens; "
            "raise --batch-size, or pass --devices."
        )
    return count


@contextmanager
def launch_workers(function: Callable[[World], Any], process_count: int, use_gpus: bool) -> Iterator[World]:
    """Call `function`, which must pickle, on ranks 1 and up, and yield the world of rank 0.

    If those ranks fail to start, yields a world of this process alone, with a notice.
    """
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        thread_count = torch.get_num_threads()
        stack.callback(torch.set_num_threads, thread_count)
        variables = {"OMP_NUM_THREADS": str(max(thread_count // process_count, 1))}
        (directory / "job").write_bytes(pickle.dumps((function, process_count, use_gpus)))
        with ExitStack() as worker_stack:
            workers = [
                worker_stack.enter_context(
                    start_process(
                        [*WORKER_COMMAND, str(directory)],
                        directory,
                        variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    )
                )
                for rank in range(1, process_count)
            ]
            failure = (check_collectives(process_count, directory) if use_gpus else "") or wait_until_ready(
                workers, directory
            )
            if not failure:
                stack.push(worker_stack.pop_all())
        if failure:
            print_notice(f"Training on one device: {process_count} processes failed their start-up check ({failure}).")
            yield World()
            return
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
        world = stack.enter_context(join_workers(directory, 0, process_count, use_gpus))
        try:
            yield world
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or "gloo" in str(error):
                reason = read_last_error_line(directory) or "it was killed or timed out, perhaps for lack of memory"
                raise RunError(
                    f"another process failed or hangs ({reason}); resume, if need be with --devices 1"
                ) from None
            raise


@contextmanager
def start_process(
    arguments: list[str], directory: Path, variables: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run Python in a session of its own, where Ctrl-C does not reach it. It is terminated after the block."""
    # In this process's order, so that nothing in site-packages or the working directory hides a standard module.
    search_path = os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])])
    environment = os.environ | variables | {"PYTHONPATH": search_path, "PYTHONSAFEPATH": "1"}
    with (directory / "output").open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    with process:  # closing its standard input ends a worker
        try:
            yield process
        finally:
            process.terminate()


def read_last_error_line(directory: Path) -> str:
    """Return the last line of the other processes' output that names an error."""
    lines = (directory / "output").read_text(errors="replace").splitlines()
    return next((line.strip()[:200] for line in reversed(lines) if "Error" in line and "ChildFailed" not in line), "")


def check_collectives(process_count: int, directory: Path) -> str:
    """Return why the GPUs cannot exchange a tensor, or "". Other processes try it, since a failure can be a hang."""
    with start_process([*CHECK_COMMAND, f"--nproc-per-node={process_count}", "-m", __name__], directory, {}) as check:
        try:
            return (read_last_error_line(directory) or "an all-reduce failed") if check.wait(STARTUP_TIMEOUT) else ""
        except subprocess.TimeoutExpired:
            return f"an all-reduce took over {STARTUP_TIMEOUT} s"


def wait_until_ready(workers: list[subprocess.Popen[bytes]], directory: Path) -> str:
    """Return why a worker did not get as far as the rendezvous, or ""."""
    deadline = time.monotonic() + STARTUP_TIMEOUT
    while len(list(directory.glob("ready-*"))) < len(workers):
        if any(worker.poll() is not None for worker in workers):
            return read_last_error_line(directory) or "a process exited"
        if time.monotonic() > deadline:
            return f"a process took over {STARTUP_TIMEOUT} s to start"
        time.sleep(0.05)
    return ""


@contextmanager
def join_workers(directory: Path, rank: int, process_count: int, use_gpus: bool) -> Iterator[World]:
    """Meet through a file, and connect over the loopback interface."""
    with ExitStack() as stack:
        if sys.platform == "linux" and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        address = (directory / "store").as_uri()
        yield stack.enter_context(
            open_process_group(use_gpus, init_method=address, rank=rank, world_size=process_count)
        )


def run_worker() -> None:
    """The entry point of ranks 1 and up. They leave signals to rank 0, and end when it does."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    directory = Path(sys.argv[1])
    rank = int(os.environ["RANK"])
    function, process_count, use_gpus = pickle.loads((directory / "job").read_bytes())
    (directory / f"ready-{rank}").touch()
    with join_workers(directory, rank, process_count, use_gpus) as world:
        function(world)


if __name__ == "__main__":
    with join_torchrun() as check_world:
        total = check_world.all_reduce_sum(torch.ones(2**20, device=f"cuda:{os.environ['LOCAL_RANK']}"))
        if not total.eq(check_world.size).all():
            raise ArithmeticError("an all-reduce gave a wrong sum")
