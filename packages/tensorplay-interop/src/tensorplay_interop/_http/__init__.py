"""tensorshare's HTTP protocol, and a binary body on the same route.

FastAPI and httpx are imported only when a router or a client is made.
"""

from tensorplay_interop._http.client import TensorShareClient
from tensorplay_interop._http.protocol import (
    DefaultResponse,
    TensorShareServer,
    prepare_tensors_to_dict,
)
from tensorplay_interop._http.server import (
    create_async_tensorshare_router,
    create_tensorshare_router,
)

__all__ = [
    "DefaultResponse",
    "TensorShareClient",
    "TensorShareServer",
    "create_async_tensorshare_router",
    "create_tensorshare_router",
    "prepare_tensors_to_dict",
]
