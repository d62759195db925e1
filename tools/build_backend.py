"""Hatchling, except that an installer is sent to this repository for our own packages.

None of our names is on a package index, and someone else could publish one. A built wheel pins
its siblings to a local version, which no index can host; while pip is working out what to install
from this folder, each such pin is shown to it as the sibling's path instead.
"""

import re
from pathlib import Path

from hatchling.build import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)
from hatchling.builders.wheel import WheelBuilder

PACKAGES = Path(__file__).resolve().parent.parent / "packages"
_PIN = re.compile(r"^Requires-Dist: (tensorplay-[a-z]+)(\[.*\])?==[^;\n]+", re.MULTILINE)


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    builder = WheelBuilder(str(Path.cwd()))
    metadata = builder.config.core_metadata_constructor(builder.metadata)
    located = _PIN.sub(
        lambda pin: f"Requires-Dist: {pin[1]}{pin[2] or ''} @ {(PACKAGES / pin[1]).as_uri()} ",
        metadata,
    )
    folder = Path(metadata_directory, f"{builder.artifact_project_id}.dist-info")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(located, encoding="utf-8")
    return folder.name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
