"""Signal processing."""

from tensorplay.signal import windows
