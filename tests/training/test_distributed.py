"""Several processes over gloo."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import minibert
from minibert.tasks.table import TASKS
from minibert.training import launcher
from minibert.training.schedule import Schedule
from tests.support import assert_same_steps, build_command, run_cli, run_forked, run_python, stop_after

EXACT = {"dropout": 0, "precision": "fp32"}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_ranks(size, port, arguments, prepare_rank=lambda rank: None):
    """Return the exit statuses of forked processes that are given torchrun's variables."""

    def run_rank(rank):
        variables = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME="lo")
        prepare_rank(rank)
        return run_cli(*arguments)

    return [wait() for wait in [run_forked(lambda rank=rank: run_rank(rank), False) for rank in range(size)]]


def call_at_step(monkeypatch, step, action):
    get_lr = Schedule.get_lr
    monkeypatch.setattr(
        Schedule,
        "get_lr",
        lambda self, current_step: (current_step == step and action(), get_lr(self, current_step))[1],
    )


@pytest.mark.parametrize("name", [*TASKS, "heads", "ensemble"])
def test_three_processes_match_one(train_kwargs, port, name):
    flags = train_kwargs[name] | EXACT | {"batch_size": 7, "micro_batch": 2, "steps": 6 - 4 * (name == "ensemble")}
    expected = minibert.train(**flags, out="one")
    assert run_ranks(3, port, build_command(**flags, out="three")) == [0, 0, 0]
    assert_same_steps(expected, "three")


def test_user_error_reaches_every_process(train_kwargs, port):
    assert run_ranks(2, port, build_command(**train_kwargs["mlm"] | {"data": "nothing.txt"})) == [2, 2]


def test_hung_rank_fails_the_others_at_the_timeout(train_kwargs, port, monkeypatch):
    monkeypatch.setattr("minibert.training.distributed.COLLECTIVE_TIMEOUT", timedelta(seconds=3))
    read_end, write_end = os.pipe()

    def hang_rank_1(rank):
        if rank == 1:
            os.close(write_end)
            call_at_step(monkeypatch, 1, lambda: os.read(read_end, 1) and os._exit(7))
        else:
            monkeypatch.setattr("traceback.print_exc", lambda file: os.write(write_end, b"x"))  # rank 0 has given up

    assert run_ranks(2, port, build_command(**train_kwargs["mlm"]), hang_rank_1) == [99, 7]


def test_run_resumes_on_two_nodes_under_torchrun(train_kwargs, port, monkeypatch):
    expected = minibert.train(**train_kwargs["mlm"] | EXACT, out="one")
    stop_after(monkeypatch, 5)
    minibert.train(**train_kwargs["mlm"] | EXACT)

    def run_node(rank):
        node = "--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"
        arguments = "-m", "minibert", "train", "mlm", "--resume"
        return run_python("-m", "torch.distributed.run", *node, *arguments, env={"GLOO_SOCKET_IFNAME": "lo"})

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_node, range(2))
    assert "in 2 processes" in first.stderr and "perplexity" in first.stdout and not second.stdout
    assert_same_steps(expected, "runs/mlm")


def test_devices_flag_starts_workers_and_signal_saves_and_mirrors(train_kwargs, monkeypatch, capsys):
    flags = train_kwargs["mlm"] | EXACT
    expected = minibert.train(**flags, out="one")
    Path("random.py").write_text("raise ImportError('a worker imported from the working directory')")

    def train_until_signal():  # forked, so that the processes that later tests fork inherit no process group
        call_at_step(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert run_cli(*build_command(**flags, devices=2, mirror="drive")) == 128 + signal.SIGTERM
        assert "in 2 processes" in capsys.readouterr().err
        assert not torch.distributed.is_initialized()

    assert run_forked(train_until_signal) == 0
    result = minibert.train("mlm", resume=True, mirror="drive", out="restored", devices=1)
    assert "Resuming after step 5" in capsys.readouterr().err
    assert_same_steps(expected, result)


def test_failed_startup_falls_back_to_one_process(train_kwargs, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "WORKER_COMMAND", ("-c", "raise OSError('no driver')"))
    assert minibert.train(**train_kwargs["mlm"], devices=2).finished
    assert (
        "Training on one device: 2 processes failed their start-up check (OSError: no driver)"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize(("batch_size", "layout", "expected"), [(8, "lines", 1), (32, "blocks", 2), (512, "lines", 2)])
def test_auto_uses_the_gpus_that_a_step_keeps_busy(train_kwargs, monkeypatch, batch_size, layout, expected):
    counts = []
    monkeypatch.setattr(launcher, "count_gpus", lambda device: 2)
    monkeypatch.setattr(launcher, "is_sm80_or_newer", lambda device: False)
    choose = launcher.choose_process_count
    monkeypatch.setattr("minibert.pipeline.experiment.choose_process_count", lambda *a: counts.append(choose(*a)) or 1)
    minibert.train(**train_kwargs["mlm"] | {"batch_size": batch_size, "steps": 1}, layout=layout, max_length=64)
    assert counts == [expected]
    with pytest.raises(minibert.UserError, match="only 2 GPUs"):
        choose(3, "auto", float)
