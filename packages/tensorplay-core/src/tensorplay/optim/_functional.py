"""The optimizers' steps as functions of lists of tensors.

Their `foreach`, `fused`, `has_complex` and `has_sparse_grad` choose among PyTorch's
implementations of one result. There is one here, which serves every value.
"""

from tensorplay.optim.adadelta import adadelta as adadelta
from tensorplay.optim.adagrad import adagrad as adagrad
from tensorplay.optim.adam import adam as adam
from tensorplay.optim.adamax import adamax as adamax
from tensorplay.optim.adamw import adamw as adamw
from tensorplay.optim.asgd import asgd as asgd
from tensorplay.optim.nadam import nadam as nadam
from tensorplay.optim.radam import radam as radam
from tensorplay.optim.rmsprop import rmsprop as rmsprop
from tensorplay.optim.rprop import rprop as rprop
from tensorplay.optim.sgd import sgd as sgd
