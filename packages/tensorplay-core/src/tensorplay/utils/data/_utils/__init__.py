"""The parts of a loader. Libraries import those without an underscore by PyTorch's paths."""

from tensorplay.utils.data._utils import collate, fetch, pin_memory, worker
