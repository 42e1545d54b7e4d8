"""What is minimised and what is reported: the graphs of the loss and the metrics."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from odin import backend as K, nnet as N
from odin.graph import walk
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.rewrites import frozen_statistics
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.training.argument_checks import accepts, takes
from odin.training.data.batches import Signature
from odin.training.graphs.forward import Forward
from odin.training.graphs.means import Terms, terms_of
from odin.training.graphs.metrics import Arguments, EpochMetric, arguments
from odin.training.graphs.moments import Moments, none_shared, with_shared_moments
from odin.training.graphs.one_hot import AccuracyCall, OneHotCounter
from odin.training.graphs.truncation import TruncationError, carry_states
from odin.training.optimizers.base import Optimizer, Parameters, Updates, as_variables
from odin.utils import nest

Score: TypeAlias = Callable[..., Tensor]
Metrics: TypeAlias = (
    Score | EpochMetric | Iterable[Score | EpochMetric] | Mapping[str, Score | EpochMetric]
)
Transform: TypeAlias = Callable[[N.ComputationGraph], N.ComputationGraph]

_OUTPUT = "trainer output"  # a tag that follows the model's output through a transform


class Scores(NamedTuple):
    """The terms of the loss and of each metric of a batch, and its count of targets.

    Attributes:
        outputs: the model's, which the figures read.
        is_masked: whether a mask tells the real steps of a batch.
        by_length: whether padding could change a figure, so that a batch must have none.
    """

    inputs: list[Tensor]
    figures: dict[str, Terms]
    weight: Tensor
    outputs: list[Tensor]
    is_masked: bool
    by_length: bool
    one_hot: OneHotCounter


class Descent(NamedTuple):
    """What a training step computes. `ends` are the states to carry into the next piece.

    Where several batches make one update, batch norm's `statistics` are averaged by `size`.
    """

    scores: Scores
    loss: Tensor
    parameters: list[Variable]
    size: Tensor
    statistics: Updates
    ends: list[Tensor]
    moments: Moments


class Objective:
    """Builds the graphs of one model, for batches of any signature."""

    epoch_metrics: Mapping[str, EpochMetric] = MappingProxyType({})

    def __init__(
        self,
        model: N.Layer,
        loss: Score,
        metrics: Metrics,
        parameters: Parameters,
        transform: Transform | None,
    ) -> None:
        self.model = model
        named = _by_name(loss, metrics).items()
        self.scores = {name: f for name, f in named if not isinstance(f, EpochMetric)}
        self.epoch_metrics = {name: f for name, f in named if isinstance(f, EpochMetric)}
        self._parameters = None if parameters is None else as_variables(parameters)
        self._transform = transform
        self._collectors: dict[tuple[Variable, ...], Variable] = {}

    @functools.cached_property
    def own_lengths(self) -> bool:
        """Whether a figure takes targets of their own length."""
        functions = [*self.scores.values(), *(m.function for m in self.epoch_metrics.values())]
        return any(takes(f, "target_mask") for f in functions)

    @functools.cached_property
    def several_labels(self) -> set[AccuracyCall]:
        """The calls of `accuracy` that have met a target that is not one-hot."""
        return set()

    def traced(self) -> list[Any]:
        """All that its graphs are made from."""
        return [self.model, *self.scores.values(), self._parameters, self._transform]

    def evaluation(self, signature: Signature) -> tuple[Scores, dict[str, Arguments]]:
        """The figures outside training, and the `arguments` of each `EpochMetric`."""
        with K.training(False):
            forward = Forward(self.model, signature)
            figures = [self._score(name, forward, forward.output) for name in self.scores]
        given = {name: arguments(metric, forward) for name, metric in self.epoch_metrics.items()}
        return self._scores(signature, forward, figures, nest.flatten(forward.output)), given

    def descent(self, signature: Signature, optimizer: Optimizer, continued: bool) -> Descent:
        """The figures in training. A truncated piece is `continued` if it follows another."""
        try:
            return self._descent(signature, optimizer, continued, masked=True)
        except TruncationError:
            # Strides under a mask cannot be cut, but the rows can do without the mask of padding.
            if any(field.ragged for field in signature.fields):
                with contextlib.suppress(TypeError):  # the model's call may need its mask
                    return self._descent(signature, optimizer, continued, masked=False)
            raise

    def _descent(
        self, signature: Signature, optimizer: Optimizer, continued: bool, masked: bool
    ) -> Descent:
        with K.training():
            forward = Forward(self.model, signature, masked)
            leaves = [IDENTITY(leaf) for leaf in nest.flatten(forward.output)]
            for index, leaf in enumerate(leaves):
                leaf.tags[_OUTPUT] = index
            loss = self._score("loss", forward, nest.unflatten(forward.output, leaves))
            graph = N.ComputationGraph(loss)
            frozen = frozen_statistics(graph)
            graph = self._transformed(graph.replace(frozen) if frozen else graph)
            # Metrics read the output of the transformed graph, so that the model runs only once.
            for node in walk.toposort(graph.outputs[:1]):
                if _OUTPUT in node.tags:
                    leaves[node.tags[_OUTPUT]] = node
            output = nest.unflatten(forward.output, leaves)
            metrics = [self._score(name, forward, output) for name in list(self.scores)[1:]]
        parameters = optimizer._choose(graph, self._parameters)
        self._require_saved(parameters)
        scores = self._scores(signature, forward, [graph.outputs[0], *metrics], leaves)
        size = _rows(forward, None) if forward.has_weights else scores.weight

        values: Any = graph.outputs[0], scores.figures, dict(graph.updates), leaves
        moments = none_shared()
        ends: list[Tensor] = []
        if scores.by_length:
            values, moments = with_shared_moments(values)
        if signature.truncate is not None:
            (values, own), starts, ends = carry_states(
                (values, moments.own), values[-1], scores.inputs, signature.truncate, continued
            )
            moments = moments._replace(own=own)
            scores = scores._replace(inputs=scores.inputs + starts)
        loss, figures, statistics, outputs = values
        scores = scores._replace(figures=figures, outputs=outputs)
        return Descent(scores, loss, parameters, size, list(statistics.items()), ends, moments)

    def _scores(
        self, signature: Signature, forward: Forward, figures: list[Tensor], outputs: list[Tensor]
    ) -> Scores:
        counts = {
            name: _rows(forward, forward.weighted(None))
            if self._takes_own(name)
            else _weight(*forward.targets())
            for name in self.scores
        }
        terms = {name: terms_of(x, counts[name]) for name, x in zip(counts, figures, strict=True)}
        inputs, by_length = forward.placeholders, not forward.is_harmless(figures)
        one_hot = OneHotCounter(inputs, dict(zip(counts, figures, strict=True)))
        is_masked = signature.time_mask or any(f.ragged for f in signature.fields)
        return Scores(inputs, terms, counts["loss"], outputs, is_masked, by_length, one_hot)

    def _takes_own(self, name: str) -> bool:
        return takes(self.scores[name], "target_mask")

    def _require_saved(self, parameters: list[Variable]) -> None:
        saved = set(self.model.named_variables().values())
        parts = [part for p in parameters for part in getattr(p, "parts", [p])]  # of a collector
        if strays := [part for part in parts if part not in saved]:
            raise ValueError(
                f"parameter {strays[0]!r} is not among model.variables, so it would be trained but "
                "never saved. Keep it in an attribute of the model, or leave it out with "
                "parameters=model.parameters."
            )

    def _transformed(self, graph: N.ComputationGraph) -> N.ComputationGraph:
        if self._transform is None:
            return graph
        graph = self._transform(graph)
        if not isinstance(graph, N.ComputationGraph) or not graph.outputs:
            raise TypeError(
                "transform must return an N.ComputationGraph whose first output is the loss; "
                f"got {graph!r:.60}"
            )
        # Each call of the transform makes its own collector, but the optimizer's state is for one.
        for new in [p for p in graph.parameters if hasattr(p, "parts")]:
            if (first := self._collectors.setdefault(tuple(new.parts), new)) is not new:
                graph = graph.replace({new: first})
        return graph

    def _score(self, name: str, forward: Forward, output: Any) -> Tensor:
        function, own = self.scores[name], self._takes_own(name)
        if own:
            target, mask, target_mask = forward.own_targets()
            function = functools.partial(function, target_mask=target_mask)
        else:
            target, mask = forward.targets()
        if takes(function, "mask"):
            value = function(output, target, mask=mask)
        elif mask is None:
            value = function(output, target)
        else:
            raise TypeError(
                f"the targets are masked or weighted, but {name!r} takes no mask, so it would "
                "count all alike. Write it as f(output, target, mask=None)."
            )
        if not isinstance(value, Tensor) or value.ndim:
            raise ValueError(f"{name!r} must return a scalar tensor, such as a mean; got {value!r}")
        return value


def _by_name(loss: Score, metrics: Metrics) -> dict[str, Any]:
    """The loss, then the metrics, under the names that they are reported by."""
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        listed = (
            metrics if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
        )
        named = [(_name(metric), metric) for metric in listed]
    scores: dict[str, Any] = {}
    for name, function in [("loss", loss), *named]:
        if not (_is_score(function) or (scores and isinstance(function, EpochMetric))):
            raise TypeError(
                "a loss or a metric is a function of (output, target, mask=None), such as "
                f"N.losses.cross_entropy, and gets the mask by that name; got {function!r}"
            )
        if name in scores or not isinstance(name, str) or name.startswith("val_"):
            raise ValueError(
                f"a metric cannot be called {name!r}: its name must be a string of its own, not "
                "starting with 'val_'. Name them in a dict: metrics={'name': function}."
            )
        scores[name] = function
    return scores


def _is_score(function: Any) -> bool:
    """Whether it takes an output and a target, and needs no more than the masks that it names."""
    if not callable(function):
        return False
    masks = {name: None for name in ("mask", "target_mask") if takes(function, name)}
    return accepts(function, "output", "target", **masks)


def _name(metric: Any) -> str:
    metric = metric.function if isinstance(metric, EpochMetric) else metric
    while isinstance(metric, functools.partial):
        metric = metric.func
    return getattr(metric, "__name__", type(metric).__name__)


def _weight(target: Any, mask: Tensor | None) -> Tensor:
    """The number of target elements that are not masked."""
    shape = K.shape(nest.flatten(target)[0])
    if mask is None:
        count: Tensor = K.cast(math.prod(shape), "float64")
        return count
    return K.sum(K.cast(mask, "float64")) * math.prod(shape[mask.ndim :])


def _rows(forward: Forward, weights: Tensor | None) -> Tensor:
    """The number of rows, or the sum of their `weights`."""
    return _weight(K.ones(forward.placeholders[0].dims[:1]), weights)
