"""The processes that train together: this one alone, or the ranks of an MPI job."""

import atexit
import functools
import os
import signal
import sys
import time
import warnings
import zlib
from typing import Any, TypeVar

import numpy as np

from odin import config
from odin.config.settings import usable_cores

Value = TypeVar("Value")

# What MPICH and Intel MPI, Open MPI, and MVAPICH tell the processes that they start.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LEAVING = 0
_FORWARDING_SECONDS = 0.5  # An abort discards any output that the launcher has not passed on yet.


class Group:
    """One process. All members must make the same calls in order; `what` names each call."""

    rank = 0
    size = 1

    def largest(self, what: str, *values: int) -> tuple[int, ...]:
        """For each of up to three integers, the largest that any member gives."""
        return values

    def sum(self, what: str, array: np.ndarray) -> np.ndarray:
        """The sum of the members' arrays."""
        return array

    def first(self, what: str, value: Value) -> Value:
        """The value that rank 0 gives."""
        return value

    def each(self, what: str, value: Value) -> list[Value]:
        """The value that each member gives."""
        return [value]


class MPIGroup(Group):
    """Every rank of the job.

    Each exchange begins with a roll call, which a rank also answers as it exits. So one that has
    left, or has gone another way, makes the rest raise instead of wait for ever.
    """

    def __init__(self, MPI: Any) -> None:
        self._MPI, self._world = MPI, MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self._broken = False
        atexit.register(self._leave)
        _end_job_on_exception()
        host = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        if config.source("threads") == "default":
            # A launcher that binds ranks to cores has divided them already.
            bound = len(set(host.allgather(_cores()))) > 1
            share = ((os.cpu_count() or 1) if bound else usable_cores()) // host.size
            config.update(threads=min(max(share, 1), config.get("threads")))
        host.Free()

    def largest(self, what: str, *values: int) -> tuple[int, ...]:
        if self._broken:
            raise RuntimeError("the MPI ranks went different ways earlier, and cannot go on")
        lowest, highest, *found = self._roll_call(zlib.crc32(what.encode()) + 1, values)
        if lowest != highest:
            cause = "has exited" if lowest == _LEAVING else "is doing something else"
            raise RuntimeError(
                f"MPI rank {self.rank} is waiting for {what}, but another rank {cause}. Every rank "
                "must call fit with the same model, options and data: it takes its own share."
            )
        return tuple(found[: len(values)])

    def sum(self, what: str, array: np.ndarray) -> np.ndarray:
        self.largest(f"{what} ({array.size} values)")
        total = np.empty_like(array)
        self._world.Allreduce(np.ascontiguousarray(array), total)
        return total

    def first(self, what: str, value: Value) -> Value:
        self.largest(what)
        result: Value = self._world.bcast(value)
        return result

    def each(self, what: str, value: Value) -> list[Value]:
        self.largest(what)
        return list(self._world.allgather(value))

    def _roll_call(self, tag: int, values: tuple[int, ...] = ()) -> list[int]:
        answer = np.array([-tag, tag, *values, 0, 0, 0][:5], np.int64)
        self._world.Allreduce(self._MPI.IN_PLACE, answer, self._MPI.MAX)
        answer[0] *= -1  # now the lowest tag, beside the highest
        self._broken = bool(answer[0] != answer[1])
        return list(map(int, answer))

    def _leave(self) -> None:
        if not self._broken and not self._MPI.Is_finalized():
            self._roll_call(_LEAVING)


@functools.cache
def _end_job_on_exception() -> None:
    """Make an uncaught exception end the whole job at once, whatever the other ranks are doing."""
    report = sys.excepthook

    def hook(*exception: Any) -> None:
        try:
            report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(_FORWARDING_SECONDS)
        finally:
            MPI = sys.modules.get("mpi4py.MPI")
            if MPI is not None and MPI.Is_initialized() and not MPI.Is_finalized():
                MPI.COMM_WORLD.Abort(1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    sys.excepthook = hook


def _cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())


def _number(*names: str) -> int | None:
    """The number in the first of these environment variables that holds one."""
    words = (os.environ.get(name, "") for name in names)
    return next((int(word) for word in words if word.isdecimal()), None)


def _opted_out() -> bool:
    return os.environ.get("ODIN_MPI", "").strip().lower() in ("0", "false", "off", "no")


def _slurm_tasks() -> int:
    """How many tasks `srun` started. A batch script has SLURM_NTASKS too, but is one process."""
    in_step = _number("SLURM_PROCID") or "PMIX_RANK" in os.environ
    return _number("SLURM_STEP_NUM_TASKS", *(["SLURM_NTASKS"] if in_step else [])) or 1


@functools.cache
def current_group() -> Group:
    """The ranks of the job if an MPI launcher started several, and else this process alone."""
    launched = _number(*_SIZE_VARIABLES)
    if launched == 1 or _opted_out():
        return Group()
    group = _join(launched) if launched or "PMIX_RANK" in os.environ else Group()
    if group.size == 1 and (tasks := _slurm_tasks()) > 1:
        warnings.warn(
            f"srun started {tasks} tasks without MPI, so each trains alone, as rank 0. To train "
            "together, start them with `srun --mpi=pmix`, `srun --mpi=pmi2` or mpiexec. If they "
            "are separate runs, set ODIN_MPI=0.",
            stacklevel=3,
        )
    return group


def _join(launched: int | None) -> Group:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        # PMIx gives no count. If there are other ranks after all, they raise.
        if launched is None and not _number("PMIX_RANK") and _slurm_tasks() == 1:
            return Group()
        raise ImportError(
            "this process was started by an MPI launcher, but mpi4py cannot be loaded, so each "
            f"rank would train alone ({error}). Install it: pip install 'odin-nn[mpi]'. If they "
            "are separate runs, set ODIN_MPI=0."
        ) from error
    if launched not in (None, MPI.COMM_WORLD.size):
        raise RuntimeError(
            f"the launcher started {launched} processes, but mpi4py sees {MPI.COMM_WORLD.size}. "
            "Use the mpiexec of the MPI library that mpi4py loads."
        )
    return MPIGroup(MPI) if MPI.COMM_WORLD.size > 1 else Group()


# MPICH's launcher overlooks a rank that fails before it has joined, say while loading its data, and
# the others wait for it for ever. It does notice a death by signal.
if "PMI_FD" in os.environ and os.environ.get("PMI_SIZE", "1") != "1" and not _opted_out():
    _end_job_on_exception()
