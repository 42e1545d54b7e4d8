"""Where a run stands, and how that becomes a snapshot and comes back from one."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from odin.graph import randomness
from odin.graph.variable import Variable
from odin.nnet import Layer
from odin.nnet.core import tree, unlisted_weights
from odin.training.graphs.means import Means
from odin.training.optimizers.base import MisfitError
from odin.training.parallel import Group
from odin.training.run.callbacks import Callback, Run
from odin.training.run.checkpoint import Snapshot, Stage, under

Split: TypeAlias = tuple[dict[str, Any], dict[str, np.ndarray]]  # a state's JSON part, and arrays
Sections: TypeAlias = dict[str, dict[str, Variable]]


class FitState:
    """All that changes during `fit`.

    Attributes:
        key: the seed of the batch order and the noise. With the epoch and the step it fixes both.
        plan: the options that give `batch` its meaning.
        batch: the steps finished in this epoch.
        carried: this process's loop states, between the pieces of a truncated batch.
    """

    def __init__(self, run: Run, group: Group, names: Sequence[str], plan: dict[str, Any]) -> None:
        self.run, self._group, self.plan = run, group, plan
        self.key = list(randomness.current().advance())
        self.batch, self.means = 0, Means(names)
        self.carried: list[np.ndarray] = []
        self._shared = set(run.model.variables)  # those that all ranks are known to agree on
        self._callbacks: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in run.callbacks:
            name = type(callback).__name__
            self._callbacks[f"{name}.{seen[name]}"] = callback
            seen[name] += 1

    def callback_states(self) -> dict[str, Split]:
        """What each callback wants kept."""
        return {name: _split(name, c.get_state()) for name, c in self._callbacks.items()}

    def snapshot(self, stages: list[Stage], callbacks: Mapping[str, Split]) -> Snapshot:
        """The state as data, with the states of these `callbacks`. All ranks must ask."""
        run = self.run
        arrays = under("terms", self.means.terms if self.batch else {})
        groups, buffers = run.optimizer._state(self._paths())
        sections = self._weights() | {"optimizer": buffers}
        for section, variables in sections.items():
            arrays |= under(section, {name: v.get_value() for name, v in variables.items()})
        for rank, carried in enumerate(self._group.each("the carried states", self.carried)):
            arrays |= under(f"carried/{rank}", {str(i): x for i, x in enumerate(carried)})
        for name, (_, own) in callbacks.items():
            arrays |= under(f"callbacks/{name}", own)
        return Snapshot(
            layers=_describe(run.model),
            optimizer=type(run.optimizer).__name__,
            key=self.key,
            epoch=run.epoch,
            step=run.step,
            batch=self.batch,
            plan=self.plan,
            sums=self.means.sums(),
            weight=self.means.weight,
            history={name: list(values) for name, values in run.history.items()},
            callbacks={name: plain for name, (plain, _) in callbacks.items()},
            groups=groups,
            stages=stages,
            arrays=arrays,
        )

    def restore(self, saved: Snapshot, source: str, parameters: list[Variable]) -> bool:
        """Take on all of `saved` but the callbacks' states or, if it does not fit, nothing.

        `parameters` are those being trained. It returns whether their steps must be built again.
        """
        paths, groups, buffers = self._paths(), saved.groups, saved.section("optimizer")
        if any(name.isdecimal() for name in buffers):  # version 1 holds the one group in training
            groups = [[paths[parameter] for parameter in parameters]]
            buffers = under("0", buffers)
        weights = self._weights()
        try:
            if problem := self._misfit(saved, weights):
                raise MisfitError(problem)
            rearranged = self.run.optimizer._restore(paths, groups, buffers)
        except MisfitError as error:
            raise ValueError(
                f"cannot resume from {source}: {error}. Nothing was changed. Go back to what it "
                "was written with, or start a new run in another folder."
            ) from None
        for section, variables in weights.items():
            for name, value in saved.section(section).items():
                variables[name].set_value(value)
        tree.warn_of_absent(self._absent(saved), source)
        run = self.run
        self.key, self.batch, run.epoch, run.step = saved.key, saved.batch, saved.epoch, saved.step
        if saved.batch:
            terms = saved.section("terms")
            for name in self.means.terms:
                whole = np.array([[saved.sums.get(name, np.nan), saved.weight]])
                self.means.terms[name] = terms.get(name, whole)
            self.means.weight = saved.weight
        run.history._extend(saved.history)
        carried = saved.section(f"carried/{run.rank}")
        self.carried = [carried[name] for name in sorted(carried, key=lambda k: (len(k), k))]
        return rearranged

    def share_new_variables(self) -> None:
        """Give every rank the values of rank 0 for the variables that a callback has added."""
        new = [variable for variable in self.run.model.variables if variable not in self._shared]
        if new:
            values = self._group.first("the weights of a new layer", [v.get_value() for v in new])
            for variable, value in zip(new, values, strict=True):
                variable.set_value(value)
            self._shared.update(new)

    def restore_callbacks(self, saved: Snapshot) -> None:
        """Give each callback the state of the one that had its class and place, if any."""
        for name, callback in self._callbacks.items():
            if name in saved.callbacks:
                callback.set_state(saved.callbacks[name] | saved.section(f"callbacks/{name}"))

    def _weights(self) -> Sections:
        """The model's variables by path, and by number the weights that it only closes over."""
        outside = enumerate(unlisted_weights.closed_over(self.run.model))
        return {
            "model": self.run.model.named_variables(),
            "closed_over": {str(number): variable for number, variable in outside},
        }

    def _paths(self) -> dict[Variable, str]:
        """The path of each variable of the model, and of each collector of them that is trained."""
        paths = {variable: path for path, variable in self.run.model.named_variables().items()}
        for parameter in self.run.optimizer._trained():
            parts = getattr(parameter, "parts", ())
            if parts and all(part in paths for part in parts):
                paths[parameter] = "+".join(paths[part] for part in parts)
        return paths

    def _misfit(self, saved: Snapshot, weights: Sections) -> str | None:
        layers, optimizer = _describe(self.run.model), type(self.run.optimizer).__name__
        absent, shapes = self._absent(saved), _shapes(weights["model"])
        shapes = {path: shape for path, shape in shapes.items() if path not in absent}
        if problem := _difference(shapes, _shapes(saved.section("model"))):
            return f"it holds another model: {problem}"
        if problem := _difference(layers, saved.layers):
            return f"it holds another model: {problem}"
        outside = _shapes(saved.section("closed_over"))  # Version 1 has none.
        if outside and (problem := _difference(_shapes(weights["closed_over"]), outside)):
            return f"its model closed over other weights: {problem}"
        if saved.optimizer != optimizer:
            return f"its optimizer is {saved.optimizer}, not {optimizer}"
        if saved.batch and (problem := _difference(self.plan, saved.plan)):
            return f"it stopped in the middle of an epoch, which had other batches: {problem}"
        return None

    def _absent(self, saved: Snapshot) -> list[str]:
        held, variables = saved.section("model"), self.run.model.named_variables()
        return [path for path, v in variables.items() if path not in held and tree.is_optional(v)]


def _shapes(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"of shape {value.shape}" for name, value in values.items()}


def _difference(here: Mapping[str, Any], there: Mapping[str, Any]) -> str | None:
    for name in {**here, **there}:
        found, given = there.get(name, "absent"), here.get(name, "absent")
        if found != given:
            return f"{name!r} is {found} there, and {given} here"
    return None


def _describe(model: Layer) -> dict[str, str]:
    """What tells two models with the same shapes apart: each sublayer's class and activation."""
    described = {}
    for part in tree.sublayers(model):
        activation = getattr(getattr(part.value, "activation", None), "__name__", None)
        name = type(part.value).__name__
        described[part.path or "."] = f"{name}({activation})" if activation else name
    return described


def _split(name: str, state: Any) -> Split:
    try:
        arrays = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
        rest = {key: value for key, value in state.items() if key not in arrays}
        return json.loads(json.dumps(rest, default=np.generic.item)), arrays
    except (TypeError, AttributeError, ValueError):
        raise TypeError(
            f"{name.partition('.')[0]}.get_state() must return a dict whose values are arrays or "
            f"what JSON can hold; got {state!r:.80}"
        ) from None
