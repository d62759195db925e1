"""Sparse tensors: a pattern of positions, and a dense tensor with a value for each.

Every op on one is composed from ordinary ops on those values, so it needs no derivative of its
own, and the gradient of a sparse tensor has an entry only where the tensor does.
"""
