"""`Ensemble`: several models called as one, with their outputs combined."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin.deploy.model import Model
from odin.deploy.names import NamedTensors, check_names
from odin.deploy.streams import Stream, listed_rows

_METHODS: dict[str, Callable[..., Any]] = {"mean": np.mean, "max": np.max, "min": np.min}


class Ensemble(NamedTensors):
    """Models with the same outputs, used like one `Model`.

    A list for an input or a state gives each member its own value; anything else is shared.
    An output that only feeds a state may differ in shape between members: it then comes back as a
    list, with None for a member that lacks it.

    Args:
        paths: model files, or `Model` objects.
        method: ``"mean"``, ``"max"``, ``"min"``, or a function of one output of all members,
            stacked along a new first axis.
        backend: the engine that loads the files.

    Attributes:
        models: the members, in order.
    """

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str] | Model],
        method: str | Callable[[np.ndarray], Any] = "mean",
        *,
        backend: str = "numpy",
    ) -> None:
        if isinstance(paths, str | os.PathLike | Model):
            raise TypeError(f"Ensemble takes a list of paths, not the single {paths!r}.")
        if callable(method):
            self._method = method
        elif isinstance(method, str) and method in _METHODS:
            self._method = functools.partial(_METHODS[method], axis=0)
        else:
            raise ValueError(f"method is {method!r}; use 'mean', 'max', 'min' or a function.")
        self.models = [p if isinstance(p, Model) else Model(p, backend) for p in paths]
        if not self.models:
            raise ValueError("an Ensemble needs at least one model.")
        self._inputs = dict.fromkeys(name for model in self.models for name in model.inputs)
        self._outputs = dict.fromkeys(name for model in self.models for name in model.outputs)
        self._state_outputs = {name for model in self.models for name in model.states.values()}
        for index, model in enumerate(self.models):
            if lacking := self._outputs.keys() - self._state_outputs - model.outputs.keys():
                raise ValueError(
                    f"member {index} of the ensemble lacks the outputs {sorted(lacking)}; "
                    "all members need the same outputs."
                )
        shared = (n for n in self.models[0]._tensors if all(n in model for model in self.models))
        self._tensors = {name: EnsembleTensor(self, name) for name in shared}

    @property
    def metadata(self) -> list[dict[str, Any]]:
        """The metadata of each member."""
        return [model.metadata for model in self.models]

    def __call__(self, /, **arrays: Any) -> dict[str, Any]:
        return self._run(self.models, arrays)

    def stream(self, /, **states: Any) -> "EnsembleStream":
        """Start a stream in which each member carries its own states, from `states` or zeros."""
        carried = [model._chunks.cut.program.states for model in self.models]
        check_names(states, dict.fromkeys(name for names in carried for name in names), "state")
        own = self._share_out(states, carried)
        return EnsembleStream(self, [m.stream(**s) for m, s in zip(self.models, own, strict=True)])

    def describe(self, max_depth: int | None = None) -> str:
        """The description of each member."""
        texts = (model.describe(max_depth) for model in self.models)
        return "\n\n".join(f"member {index}\n{text}" for index, text in enumerate(texts))

    def _run(self, members: Sequence[Model | Stream], arrays: dict[str, Any]) -> dict[str, Any]:
        check_names(arrays, self._inputs, "input")
        own = self._share_out(arrays, [model.inputs for model in self.models])
        results = [member(**inputs) for member, inputs in zip(members, own, strict=True)]
        return {name: self._combine(name, [r.get(name) for r in results]) for name in self._outputs}

    def _share_out(self, values: Mapping[str, Any], takers: Sequence[Any]) -> list[dict[str, Any]]:
        """Each member's part of `values`: the names that are in its entry of `takers`."""
        for name, value in values.items():
            if isinstance(value, list) and len(value) != len(takers):
                raise ValueError(
                    f"{name!r} is a list of {len(value)} values, but the ensemble has "
                    f"{len(takers)} members. Give one each, or one array to share."
                )
        return [
            {n: v[index] if isinstance(v, list) else v for n, v in values.items() if n in taker}
            for index, taker in enumerate(takers)
        ]

    def _combine(self, name: str, values: list[Any]) -> Any:
        shapes = [None if value is None else value.shape for value in values]
        if len(set(shapes)) == 1:
            return np.asarray(self._method(np.stack(values)))
        if name in self._state_outputs:
            return values
        raise ValueError(f"cannot combine {name!r}: the members give it the shapes {shapes}.")


class EnsembleStream:
    """An ensemble with one stream for each member. A call that fails changes no state."""

    def __init__(self, ensemble: Ensemble, streams: list[Stream]) -> None:
        self._ensemble, self.streams = ensemble, streams

    def __call__(self, /, **arrays: Any) -> dict[str, Any]:
        before = [stream.states for stream in self.streams]
        try:
            return self._ensemble._run(self.streams, arrays)
        except BaseException:
            for stream, states in zip(self.streams, before, strict=True):
                stream.states = states
            raise

    def reset(self, rows: Any = None) -> None:
        """Start all rows again in each member, or those listed."""
        rows = rows if rows is None else listed_rows(rows)
        for stream in self.streams:
            stream.reset(rows)


@dataclass(frozen=True, eq=False)
class EnsembleTensor:
    """The tensors of one name in all members."""

    ensemble: Ensemble
    name: str

    def eval(self, feed: Mapping[Any, Any] | None = None) -> Any:
        """Compute and combine them. `feed` maps the ensemble's tensors, or names, to values."""
        ensemble, named = self.ensemble, {}
        for key, value in (feed or {}).items():
            tensor = ensemble[key] if isinstance(key, str) else key
            if not isinstance(tensor, EnsembleTensor) or tensor.ensemble is not ensemble:
                raise ValueError(f"cannot feed {key!r}: it is not a tensor of this ensemble.")
            named[tensor.name] = value
        own = ensemble._share_out(named, ensemble.models)
        values = [
            model[self.name].eval({model[name]: value for name, value in given.items()})
            for model, given in zip(ensemble.models, own, strict=True)
        ]
        return ensemble._combine(self.name, values)
