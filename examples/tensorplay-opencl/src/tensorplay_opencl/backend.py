"""Devices, memory, queues and checkpoint tags."""

import functools
import os
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay.plugins import Backend

MOST_QUEUES = 64
cl: Any = None  # pyopencl, once a program has asked about devices


class Memory(NamedTuple):
    """What a storage holds."""

    buffer: Any
    device: int


class OpenCL(Backend):
    """Every device of every platform. A stream is an in-order queue, and an event is a marker."""

    name = "opencl"
    counter_random = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._contexts: dict[int, Any] = {}
        self._queues: dict[int, list[Any]] = defaultdict(list)
        self._allocated_since_wait = 0
        self._absence = "no OpenCL driver was found; `pip install 'pyopencl[pocl]'` adds one"

    @functools.cached_property
    def devices(self) -> list[Any]:
        global cl
        self._process = os.getpid()
        try:
            import pyopencl as cl
        except ImportError as error:
            self._absence = f"pyopencl cannot be imported: {error}"
            return []
        try:
            found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        except cl.Error:
            return []
        # PoCL lists a processor that its compiler does not know, and then builds nothing for it.
        usable = [each for each in found if not each.version.endswith("-generic")]
        if found and not usable:
            self._absence = (
                f"this PoCL is too old for the processor ({found[0].version}); install a newer "
                "one, such as conda-forge's pocl-cpu, and name its .icd file in OCL_ICD_VENDORS"
            )
        return usable

    def device_count(self) -> int:
        return len(self.devices)

    def why_absent(self) -> str:
        return self._absence

    def device_name(self, index: int) -> str:
        return self.devices[index].name.strip()

    def context(self, index: int) -> Any:
        self._refuse_fork()
        with self._lock:
            if index not in self._contexts:
                self._contexts[index] = cl.Context([self.devices[index]])
            return self._contexts[index]

    def queue(self, index: int) -> Any:
        """Where this thread's work goes."""
        self._refuse_fork()
        return self.current_stream(index)

    def _refuse_fork(self) -> None:
        # The driver's threads are not copied, so the child would wait for ever.
        if os.getpid() != self._process:
            raise RuntimeError("OpenCL cannot be used after fork(); use the 'spawn' start method")

    def allocate(self, index: int, nbytes: int) -> Any:
        # The driver frees a buffer only when the commands that use it are done. So streams need
        # no `record_stream`, but a program must not run too far ahead of its device.
        device, context = self.devices[index], self.context(index)
        if nbytes > device.max_mem_alloc_size:
            raise tp.OutOfMemoryError(
                f"cannot allocate {nbytes} bytes on opencl:{index}, "
                f"whose largest buffer has {device.max_mem_alloc_size}"
            )
        self._allocated_since_wait += nbytes
        if self._allocated_since_wait > min(device.global_mem_size // 8, 2**30):
            self._allocated_since_wait = 0
            self.queue(index).finish()
        return Memory(cl.Buffer(context, cl.mem_flags.READ_WRITE, max(nbytes, 1)), index)

    def copy_to_device(self, handle: Any, offset: int, source: memoryview) -> None:
        if len(source):
            cl.enqueue_copy(self.queue(handle.device), handle.buffer, source, dst_offset=offset)

    def copy_to_host(self, target: memoryview, handle: Any, offset: int) -> None:
        if len(target):
            cl.enqueue_copy(self.queue(handle.device), target, handle.buffer, src_offset=offset)

    def create_stream(self, index: int, priority: int) -> Any:
        # A priority is a hint, and OpenCL takes none. A queue may outlive its Stream with work
        # still on it, so all are kept for `synchronize`, and past a limit they are shared.
        timed = cl.command_queue_properties.PROFILING_ENABLE
        context, queues = self.context(index), self._queues[index]
        with self._lock:
            is_full = len(queues) == MOST_QUEUES
            queues.append(queues.pop(0) if is_full else cl.CommandQueue(context, properties=timed))
            return queues[-1]

    def synchronize(self, index: int) -> None:
        self._refuse_fork()
        for queue in list(self._queues[index]):
            queue.finish()

    def record_event(self, index: int, stream: Any, timed: bool) -> Any:
        self._refuse_fork()
        event = cl.enqueue_marker(stream)
        stream.flush()  # or a driver may hold the work back while another queue waits for it
        return event

    def wait_event(self, index: int, stream: Any, event: Any) -> None:
        if event.context == stream.context:
            cl.enqueue_barrier(stream, wait_for=[event])
        else:  # another device's, which only the host can wait for
            event.wait()

    def query_event(self, event: Any) -> bool:
        return event.command_execution_status <= cl.command_execution_status.COMPLETE

    def synchronize_event(self, event: Any) -> None:
        event.wait()

    def elapsed_time(self, start: Any, end: Any) -> float:
        return (end.profile.end - start.profile.end) / 1e6


backend = OpenCL()


def tag_storage(storage: Any) -> str | None:
    """The name under which a checkpoint records where a storage was."""
    return f"opencl:{storage.device.index}" if storage.device.type == "opencl" else None


def restore_storage(storage: Any, tag: str) -> Any:
    """Upload a loaded storage. Each machine numbers its devices anew, so an error lists them."""
    kind, _, number = tag.partition(":")
    if kind != "opencl" or not number.isdecimal() or not isinstance(storage, tp.UntypedStorage):
        return None
    if int(number) >= backend.device_count():
        found = [f"opencl:{at} is {backend.device_name(at)}" for at in range(len(backend.devices))]
        raise RuntimeError(
            f"cannot load onto {tag}: {', '.join(found) or backend.why_absent()}. "
            "Pass map_location to choose another device, such as 'cpu'"
        )
    return tp.UntypedStorage(storage.nbytes(), device=tag).copy_(storage)
