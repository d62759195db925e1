"""Every public name of the package."""

from tensorplay_serialization._checkpoints import (
    DEFAULT_ALIGNMENT,
    DEFAULT_PROTOCOL,
    MAGIC_NUMBER,
    MEGA_EXTENSION,
    MEGA_INDEX_SUFFIX,
    PROTOCOL_VERSION,
    inspect_checkpoint,
    load,
    save,
)
from tensorplay_serialization._errors import CheckpointError, ChecksumError
from tensorplay_serialization._format import Format, LoadOptions, SaveOptions
from tensorplay_serialization._formats.mega import parse_mega_header
from tensorplay_serialization._formats.pytorch_zip import get_unsafe_globals_in_checkpoint
from tensorplay_serialization._locations import (
    default_restore_location,
    location_tag,
    register_package,
    resolve_map_location,
)
from tensorplay_serialization._mega.conversion import convert_model, convert_to_mega
from tensorplay_serialization._pickles.allowed import (
    add_safe_globals,
    clear_safe_globals,
    get_safe_globals,
    safe_globals,
)
from tensorplay_serialization._pickles.placeholder import Placeholder
from tensorplay_serialization._settings import (
    LoadEndianness,
    get_crc32_options,
    get_default_load_endianness,
    get_default_mmap_options,
    set_crc32_options,
    set_default_load_endianness,
    set_default_mmap_options,
    skip_data,
)
from tensorplay_serialization._source import Source
from tensorplay_serialization._storage_types import (
    StorageType,
    normalize_storage_type,
    storage_to_tensor_type,
)

__all__ = [
    "DEFAULT_ALIGNMENT",
    "DEFAULT_PROTOCOL",
    "MAGIC_NUMBER",
    "MEGA_EXTENSION",
    "MEGA_INDEX_SUFFIX",
    "PROTOCOL_VERSION",
    "CheckpointError",
    "ChecksumError",
    "Format",
    "LoadEndianness",
    "LoadOptions",
    "Placeholder",
    "SaveOptions",
    "Source",
    "StorageType",
    "add_safe_globals",
    "clear_safe_globals",
    "convert_model",
    "convert_to_mega",
    "default_restore_location",
    "get_crc32_options",
    "get_default_load_endianness",
    "get_default_mmap_options",
    "get_safe_globals",
    "get_unsafe_globals_in_checkpoint",
    "inspect_checkpoint",
    "load",
    "location_tag",
    "normalize_storage_type",
    "parse_mega_header",
    "register_package",
    "resolve_map_location",
    "safe_globals",
    "save",
    "set_crc32_options",
    "set_default_load_endianness",
    "set_default_mmap_options",
    "skip_data",
    "storage_to_tensor_type",
]
