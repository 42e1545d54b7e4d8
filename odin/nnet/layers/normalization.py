"""Normalisation over the batch, and over features. Channels are on the last axis."""

from typing import Any

from odin import backend as K
from odin.graph import roles
from odin.graph.context import current_step
from odin.graph.ops.coerce import as_float
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.query import add_update
from odin.graph.tensor import Tensor, next_serial
from odin.nnet.core.arguments import Shape, with_features
from odin.nnet.core.layer import Layer
from odin.nnet.core.masks import clear

MOMENT = "moment"  # tags the "count", "mean" and "variance" of a batch, with a number for the call


class BatchNorm(Layer):
    """`gamma * (x - mean) / sqrt(variance + epsilon) + beta`, for each channel.

    In training the statistics are those of the batch's unmasked positions, and the graph's
    `updates` move the population's towards them: `new = momentum * old + (1 - momentum) * batch`,
    for the mean and the unbiased variance. Otherwise, and when it is not `trainable`, it uses the
    population's `mean` and `stdev`.
    """

    def __init__(
        self, momentum: float = 0.9, epsilon: float = 1e-5, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm: momentum must lie between 0 and 1, got {momentum!r}")
        self.momentum, self.epsilon = momentum, _checked_epsilon(epsilon)

    def build(self, shape: Shape) -> None:
        size = shape[-1:]
        self.gamma = self.parameter("gamma", size, 1.0, roles.BATCH_NORM_SCALE_PARAMETER)
        self.beta = self.parameter("beta", size, 0.0, roles.BATCH_NORM_SHIFT_PARAMETER)
        self.mean = self.parameter("mean", size, 0.0, roles.BATCH_NORM_POPULATION_MEAN)
        self.stdev = self.parameter("stdev", size, 1.0, roles.BATCH_NORM_POPULATION_STDEV)

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        x = clear(with_features(self, as_float(x), self.gamma.shape[0]), mask, "BatchNorm")
        if K.is_training() and self.trainable:
            mean, variance = self._batch_statistics(x, mask)
        else:
            mean, variance = self.mean, K.square(self.stdev)
        offset = self._marked(mean, roles.BATCH_NORM_OFFSET)
        divisor = self._marked(K.sqrt(variance + self.epsilon), roles.BATCH_NORM_DIVISOR)
        return clear((x - offset) * (self.gamma / divisor) + self.beta, mask, "BatchNorm")

    def _batch_statistics(self, x: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        """The mean and variance of `x`, whose padding is zero, with the updates hung from them."""
        if (step := current_step()) is not None:
            raise TypeError(
                f"step {step!r} calls BatchNorm in training, but the updates of its statistics "
                "cannot leave a loop. Use LayerNorm in the step, or normalise the whole sequence "
                "before it."
            )
        axes, valid = tuple(range(x.ndim - 1)), K.ones((*x.dims[:-1], 1), x.dtype)
        count = K.sum(clear(valid, mask, "BatchNorm"))
        mean = K.sum(x, axes) / K.maximum(count, 1)
        variance = K.sum(K.square(clear(x - mean, mask, "BatchNorm")), axes) / K.maximum(count, 1)
        estimate = roles.BATCH_NORM_MINIBATCH_ESTIMATE
        mean, variance = self._marked(mean, estimate), self._marked(variance, estimate)
        count, call = IDENTITY(count), next_serial()
        for name, moment in {"count": count, "mean": mean, "variance": variance}.items():
            moment.tags[MOMENT] = call, name

        # A batch says nothing about the mean unless it has one value, nor the variance without two.
        rate = 1 - self.momentum
        new_mean = self.mean + rate * (mean - self.mean)
        unbiased = variance * (count / K.maximum(count - 1, 1))
        new_stdev = K.sqrt(self.momentum * K.square(self.stdev) + rate * unbiased)
        for source, variable, new, enough in (
            (mean, self.mean, new_mean, count > 0),
            (variance, self.stdev, new_stdev, count > 1),
        ):
            add_update(source, variable, K.cast(K.where(enough, new, variable), variable.dtype))
        return mean, variance


class LayerNorm(Layer):
    """`gamma * (x - mean) / sqrt(variance + epsilon) + beta`, over the last axis."""

    def __init__(self, epsilon: float = 1e-5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.epsilon = _checked_epsilon(epsilon)

    def build(self, shape: Shape) -> None:
        # The gain is no WEIGHT, so that weight decay leaves it alone.
        self.gamma = self.parameter("gamma", shape[-1:], 1.0, roles.PARAMETER)
        self.beta = self.parameter("beta", shape[-1:], 0.0, roles.BIAS)

    def call(self, x: Tensor) -> Tensor:
        x = with_features(self, x, self.gamma.shape[0])
        return standardized(x, self.epsilon) * self.gamma + self.beta


def standardized(x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """`x` with mean 0 and variance 1 along its last axis."""
    centred = x - K.mean(x, -1, keepdims=True)
    return centred * (1 / K.sqrt(K.mean(centred * centred, -1, keepdims=True) + epsilon))


def _checked_epsilon(epsilon: float) -> float:
    if not epsilon > 0:
        raise ValueError(f"epsilon must be positive, got {epsilon!r}")
    return epsilon
