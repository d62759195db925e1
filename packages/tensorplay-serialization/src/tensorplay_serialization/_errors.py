"""What a bad file raises."""

import reprlib


class CheckpointError(ValueError, RuntimeError):
    """A file is damaged, malformed, past a limit, or not a checkpoint.

    Programs written for other loaders catch either base class.
    """


class ChecksumError(CheckpointError):
    """Bytes in a file differ from those that were saved."""


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
brief = _brief.repr  # values from a file go into messages, and may be of any length
