"""A softmax over very many classes that spends little on the rare ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.modules.container import ModuleList, Sequential
from tensorplay.nn.modules.linear import Linear
from tensorplay.nn.modules.module import Module

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """A two-level softmax over classes that are numbered from the most frequent.

    The head scores the classes below the first cutoff, and one cluster for each later range.
    Each cluster scores its classes from `div_value` times fewer features than the one before.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.cutoffs = [*cutoffs, n_classes]
        ranges = itertools.pairwise([0, *self.cutoffs])
        if len(self.cutoffs) < 2 or any(low >= high or low != int(low) for low, high in ranges):
            raise ValueError(
                f"cutoffs must be rising integers from 1 to {n_classes - 1}, but got {cutoffs}"
            )
        self.in_features, self.n_classes = in_features, n_classes
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = self.cutoffs[0], len(self.cutoffs) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            width = int(in_features // div_value**depth)
            narrow = Linear(in_features, width, False, device, dtype)
            self.tail.append(Sequential(narrow, Linear(width, high - low, False, device, dtype)))

    def reset_parameters(self) -> None:
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        """The log-probability of each target, and minus their mean."""
        if target_.dim() > 1 or not input_.dim() or input_.shape[:-1] != target_.shape:
            raise RuntimeError(
                "expected a vector and a class, or a batch of each, but got shapes "
                f"{tuple(input_.shape)} and {tuple(target_.shape)}"
            )
        features, classes = tp.atleast_2d(input_), target_.reshape(-1)
        if ((classes < 0) | (classes >= self.n_classes)).any():
            raise RuntimeError(
                f"targets must be from 0 to {self.n_classes - 1}, but range from "
                f"{classes.min().item()} to {classes.max().item()}"
            )
        in_head, in_cluster = classes.clone(), features.new_zeros(classes.shape)
        for index, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            rows = ((classes >= low) & (classes < high)).nonzero().flatten()
            if len(rows):
                in_head[rows] = self.shortlist_size + index
                found = _log_probability(self.tail[index](features[rows]), classes[rows] - low)
                in_cluster = in_cluster.index_copy(0, rows, found.to(in_cluster.dtype))
        output = in_cluster + _log_probability(self.head(features), in_head)
        return _ASMoutput(output.reshape(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class."""
        head, first = self.head(input).log_softmax(-1), self.shortlist_size
        clusters = [
            cluster(input).log_softmax(-1) + head[..., column, None]
            for column, cluster in enumerate(self.tail, first)
        ]
        return tp.cat([head[..., :first], *clusters], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class of each row. Clusters are scored only where one leads the head."""
        best = self.head(input).argmax(1)
        if (rare := best >= self.shortlist_size).any():
            best[rare] = self.log_prob(input[rare]).argmax(1)
        return best


def _log_probability(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.log_softmax(1).gather(1, classes[:, None]).squeeze(1)
