"""What this build was made with. The core links no GPU runtime: devices come from plugins."""

import tensorplay

cuda: str | None = None
hip: str | None = None
rocm: str | None = None
xpu: str | None = None
debug = False


def __getattr__(name: str) -> str:
    if name == "__version__":
        return tensorplay.__version__  # read late, because `alias_torch` changes it
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
