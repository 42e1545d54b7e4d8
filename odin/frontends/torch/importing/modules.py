"""Import a module: find sizes at which it runs, record it, build its graph and check that."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from odin import backend as K
from odin.frontends.core.folding import folding, with_size_checks
from odin.frontends.core.report import Report
from odin.frontends.torch.effects import CellSnapshot, isolated
from odin.frontends.torch.importing import IMPORT
from odin.frontends.torch.importing.checking import MOST_ELEMENTS, Checker
from odin.frontends.torch.importing.interface import Hints, Interface, as_real
from odin.frontends.torch.importing.noise import QuietReplay, is_noisy
from odin.frontends.torch.importing.python import Python
from odin.frontends.torch.importing.recorder import ModuleRecorder
from odin.frontends.torch.importing.rolling import build
from odin.frontends.torch.importing.sizes import Claim, TooSmallError
from odin.frontends.torch.importing.stepping import Stepper
from odin.frontends.torch.importing.stepwise import ModuleReplay
from odin.frontends.torch.importing.weights import Weights
from odin.frontends.torch.places import OUTERMOST, as_text, first_line, raised_at
from odin.frontends.torch.program import Recording
from odin.frontends.torch.recording import BUFFER
from odin.frontends.torch.replay import Failure
from odin.frontends.torch.tracer import plain_ops
from odin.graph import sizes
from odin.graph.context import holding
from odin.graph.primitives.elementwise import CHECK, require
from odin.graph.tensor import Tensor
from odin.utils import nest

# The sizes to try for a free first axis, and for the other free axes. Strides need multiples.
_HINTS = ((11, 11), (3, 96), (96, 3), (32, 32), (3, 1920), (3, 15360), (15360, 3), (4, 4))
_MOST_PEELED = 4  # steps of one loop
_LONG = 16  # a loop along a fixed axis of this size or more is not written out
_CAUGHT = "it catches the error of an op, which other sizes may not raise. Do without the `try`"
_DIFFERS = (
    "its results differ from those of its graph for {}. Its Python depends on a size in a way "
    "that a graph cannot hold, or its steps change tensors that share memory"
)


class _OwnError(Exception):
    """The plain module raises too, and its error is the cause of this one."""


class _Run(NamedTuple):
    """`names` are those of the outputs."""

    stepper: Stepper
    recording: Recording
    names: list[str]


def import_module(
    module: Any, shapes: Any, dtypes: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs and the outputs of the graph of `module`, by name."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, got {type(module).__name__}")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise NotImplementedError("from_torch cannot see into TorchScript. Pass the plain module.")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise ValueError("from_torch: the module has lazy parameters. Call it once first.")
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` has wrapped
    interface = Interface(module, shapes, dtypes)
    fixed = {n for x in interface.inputs for n in x.dims if isinstance(n, int) and n >= _LONG}
    with isolated(), torch.enable_grad(), _evaluating(module), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return interface.placeholders, _outputs(interface, fixed)


def _outputs(interface: Interface, fixed: set[int]) -> dict[str, Tensor]:
    """Those of the first attempt that works. The error is that of the module as it is written."""
    if fixed:
        with contextlib.suppress(NotImplementedError):
            return _Import(interface, fixed).outputs()
    attempt = _Import(interface, set())
    try:
        return attempt.outputs()
    except NotImplementedError:
        if attempt.was_asked:  # libraries leave out their short cuts on values for a compiler
            with contextlib.suppress(NotImplementedError):
                return _Import(interface, set(), as_compiler=True).outputs()
        raise


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    was_training = module.training
    with CellSnapshot(module):
        try:
            module.eval()
            yield
        finally:  # its own `train` may have more to undo than the flags
            module.train(was_training)


class _Import:
    """One attempt. The loops along axes of the `fixed` sizes stay loops too."""

    def __init__(self, interface: Interface, fixed: set[int], as_compiler: bool = False) -> None:
        self._interface, self._fixed, self._as_compiler = interface, fixed, as_compiler
        self._name = type(interface.module).__name__
        self._weights = Weights(interface.module)
        self._report = Report()
        self.was_asked = False  # whether a compiler is at work
        self._peeled: dict[int, tuple[int, int]] = {}

    def outputs(self) -> dict[str, Tensor]:
        """Raises NotImplementedError, with all that the graph cannot hold."""
        with folding():
            run = self._recorded()
            stepper, recorder = run.stepper, run.stepper.recorder
            outputs, failures = self._built(run, ModuleReplay)
            draws = is_noisy(outputs.values())
            compared = self._built(run, QuietReplay)[0] if draws else outputs
        checker = Checker(self._interface, compared, recorder.hints, draws)
        self._settle(checker, recorder)
        if recorder.prepares and not checker.repeats():
            self._report.add(self._name, recorder.prepares, BUFFER)
        self._report.raise_if_any("the module")
        if shapes := checker.disagreement([x.count for x in recorder.loops], stepper.horizon()):
            where = first_line(self._interface.module.forward)
            self._report.add(self._name, where, _DIFFERS.format(shapes))
        self._report.raise_if_any("the module")
        return {
            name: _checked(require(y, *checker.requirements), failures)
            for name, y in outputs.items()
        }

    def _settle(self, checker: Checker, recorder: ModuleRecorder) -> None:
        """Deal with all that the run took for granted about the free sizes."""
        for size, where in recorder.squeezed.items():
            checker.settle_squeeze(size, where)
        for claim, where in recorder.claims.items():
            with self._reporting(where):
                checker.settle(claim, where)
        probes: list[tuple[Hints, dict[Claim, str]]] = [({}, recorder.inner_claims)]
        probes += [(fixed, self._claims_at(checker, fixed)) for fixed in checker.short_cuts]
        for fixed, claims in probes:
            for claim, where in claims.items():
                with self._reporting(where):
                    checker.probe(claim, fixed)

    @contextlib.contextmanager
    def _reporting(self, where: str) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            self._report.add(self._name, where, str(error))

    def _claims_at(self, checker: Checker, fixed: Hints) -> dict[Claim, str]:
        """Those on the way of a short cut, which may branch again: `batch == 1 and length > 99`."""
        interface, hints, linked = self._interface, checker.hints(fixed), checker.linked(fixed)

        def blank(x: Tensor) -> Tensor:
            return K.zeros([sizes.substitute(size, linked) for size in x.dims], x.dtype)

        with folding():
            inputs = nest.map_leaves(blank, interface.inputs)
            recorder = ModuleRecorder(inputs, interface.examples(hints), hints, self._weights)
            with contextlib.suppress(Exception, TooSmallError):  # the graph need not hold this way
                self._run(Stepper(recorder, interface.module, {}))
        return recorder.claims

    def _built(
        self, run: _Run, kind: type[ModuleReplay]
    ) -> tuple[dict[str, Tensor], list[Failure]]:
        """The outputs, and where PyTorch would raise."""
        recorder = run.stepper.recorder
        values = {slot: self._weights(x) for slot, x in recorder.outside.items()}
        replay = kind(dict(enumerate(self._interface.inputs)) | values)
        build(replay, run.recording.steps, recorder.loops)
        results = with_size_checks([as_real(replay.tensor(y)) for y in run.recording.results])
        results = [require(y, *run.stepper.requirements) for y in results]
        return dict(zip(run.names, results, strict=True)), replay.failures

    def _recorded(self) -> _Run:
        """A run at the first sizes that the module takes."""
        interface, failures = self._interface, []
        tried: list[Hints] = []
        for first, others in _HINTS:
            hints = {symbol: others if symbol.axis else first for symbol in interface.symbols}
            if hints in tried or (tried and interface.elements(hints) > MOST_ELEMENTS):
                continue
            tried.append(hints)
            examples = interface.examples(hints)
            try:
                return self._recorded_at(examples, hints)
            except TooSmallError:
                continue
            except _OwnError as error:
                failures.append(error.__cause__)
        if not failures:
            raise NotImplementedError(
                f"from_torch: in {self._name}, a size that follows from free ones stays under 2, "
                "or a loop under 3 steps. Fix those axes in `shapes`."
            )
        raise ValueError(
            f"from_torch: {self._name} raises for inputs of these shapes and dtypes, at each size "
            f"that was tried for the free axes. At first: {failures[0]!r}"
        ) from failures[0]

    def _recorded_at(self, examples: list[torch.Tensor], hints: Hints) -> _Run:
        """It runs again as long as peeling a few more steps off a loop may help."""
        interface = self._interface
        recorder = ModuleRecorder(interface.inputs, examples, hints, self._weights)
        stepper = Stepper(recorder, interface.module, self._peeled)
        error = None
        try:
            recording, names = self._run(stepper)
        except Exception as raised:
            error = raised
        if recorder.peel is not None:
            number, more_front, more_back = recorder.peel
            front, back = self._peeled.get(number, (0, 0))
            if 0 < more_front + more_back <= _MOST_PEELED - front - back:
                self._peeled[number] = front + more_front, back + more_back
                return self._recorded_at(examples, hints)
        if error is not None:
            try:
                interface.plain_call(examples)
            except Exception as own:
                raise _OwnError from own
        self._refuse(recorder, error)
        return _Run(stepper, recording, names)

    def _run(self, stepper: Stepper) -> tuple[Recording, list[str]]:
        module, recorder = self._interface.module, stepper.recorder
        python = Python(stepper, self._fixed)
        with contextlib.ExitStack() as stack:
            stack.enter_context(CellSnapshot(module))
            stack.enter_context(plain_ops())
            stack.enter_context(holding(IMPORT, python))
            stack.enter_context(holding(OUTERMOST, sys._getframe()))
            stack.enter_context(recorder.recording())
            with python.watching(self._is_compiling):
                outputs = self._interface.call(recorder.arguments, follows=True)
            if recorder.raised_at:
                recorder.refuse(_CAUGHT, recorder.raised_at)
            if others := [name for name, y in outputs.items() if not torch.is_tensor(y)]:
                kinds = {name: type(outputs[name]).__name__ for name in others}
                recorder.refuse(f"it must return only tensors, but has {kinds}", self._start)
                return Recording((), (), ()), []
            return recorder.finish(list(outputs.values())), list(outputs)

    def _is_compiling(self) -> bool:
        self.was_asked = True
        return self._as_compiler

    @property
    def _start(self) -> str:
        return first_line(self._interface.module.forward)

    def _refuse(self, recorder: ModuleRecorder, error: Exception | None) -> None:
        """Raise for the problems of a run, and for an `error` that the plain module lacks."""
        for what, where in recorder.problems:
            self._report.add(self._name, where, what)
        if error is not None and (isinstance(error, NotImplementedError) or not recorder.problems):
            what = str(error)
            if not isinstance(error, NotImplementedError):
                what = f"it does not run with free sizes ({error!r:.200}). Fix them in `shapes`"
            self._report.add(self._name, raised_at(error), what)
        try:
            self._report.raise_if_any("the module")
        except NotImplementedError as refusal:
            raise refusal from error


def _checked(y: Tensor, failures: list[Failure]) -> Tensor:
    """`y`, whose call fails where PyTorch would raise."""
    for where, _, message in failures:
        valid = K.broadcast_to(~K.any(where), y.dims)
        y = CHECK(y, valid, message=as_text(message), size=0)
    return y
