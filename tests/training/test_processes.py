"""Real processes: killed in mid-training, and as the ranks of an MPI job on this machine."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from odin.training import checkpoint, parallel
from tests.training import job

ROOT = Path(__file__).parents[2]


def command(name, folder):
    return [sys.executable, "-m", "tests.training.job", name, str(folder)]


def mpi(name, folder):
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    launcher = [shutil.which("mpiexec", path=places), "-n", "2"]
    return subprocess.run(
        launcher + command(name, folder), cwd=ROOT, capture_output=True, text=True, timeout=120
    )


def results(name, folder):
    finished = mpi(name, folder)
    assert finished.returncode == 0, finished.stderr
    first, second = (np.load(folder / f"result{rank}.npy") for rank in range(2))
    assert first.tobytes() == second.tobytes()
    return first


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path):
    moments = [(1, signal.SIGKILL), (5, signal.SIGKILL), (13, signal.SIGTERM), (24, signal.SIGKILL)]
    for step, number in moments:
        with subprocess.Popen(command("long", tmp_path), cwd=ROOT, stdout=subprocess.PIPE) as child:
            for line in child.stdout:
                if int(line) >= step:
                    child.send_signal(number)
                    break
            child.communicate()
    assert checkpoint.read(tmp_path / checkpoint.FILE_NAME).step >= 23
    subprocess.run(command("long", tmp_path), cwd=ROOT, check=True, capture_output=True)
    assert np.load(tmp_path / "result0.npy").tobytes() == job.long_run(None).tobytes()
    assert sorted(os.listdir(tmp_path)) == [checkpoint.FILE_NAME, "result0.npy"]


def test_two_ranks_end_like_one_process(tmp_path):
    np.testing.assert_allclose(
        results("shared", tmp_path), job.shared_runs(None), atol=1e-5, rtol=0
    )


def test_ranks_start_alike_stop_together_and_resume_to_the_same_bits(tmp_path):
    whole, resumed = results("resumed", tmp_path)
    assert whole.tobytes() == resumed.tobytes()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", "ZeroDivisionError"),
        ("raises early", "ZeroDivisionError"),
        ("exits", "another rank has exited"),
        ("other data", "the same data"),
    ],
)
def test_a_failing_rank_ends_the_job(tmp_path, name, words):
    finished = mpi(name, tmp_path)
    assert finished.returncode != 0 and words in finished.stderr


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path):
    assert mpi("terminated", tmp_path).returncode != 0
    assert checkpoint.read(tmp_path / checkpoint.FILE_NAME).step == 3


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_a_launcher_without_mpi4py_is_an_error(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"odin-nn\[mpi\]"):
        parallel.current_group.__wrapped__()
