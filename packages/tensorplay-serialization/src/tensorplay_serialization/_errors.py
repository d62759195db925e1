"""What a bad file raises."""

import reprlib


class CheckpointError(ValueError, RuntimeError):
    """A file is damaged, malformed, past a limit, or not a checkpoint.

    Programs written for other loaders catch either base class.
    """


class ChecksumError(CheckpointError):
    """Bytes in a file differ from those that were saved."""


class _Brief(reprlib.Repr):
    def repr_instance(self, x: object, level: int) -> str:
        # A full repr of these shows a shared item once per mention, which may never end.
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        return "slice(...)" if isinstance(x, slice) else super().repr_instance(x, level)


_brief = _Brief()
_brief.maxstring = _brief.maxother = 200
brief = _brief.repr  # values from a file go into messages, and may be of any length
