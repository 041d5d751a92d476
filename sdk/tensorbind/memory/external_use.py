"""Device memory of ours that another library is using."""

import weakref
from collections.abc import Callable
from functools import partial

from tensorbind.memory.cuda.stream import DeviceFence, Fence, Stream
from tensorbind.memory.storage import Storage
from tensorbind.process import Process, this_process


class ExternalUse:
    """Orders the consumer's stream after our work, and our later work after the consumer's.

    The consumer holds this object, and through it the Storage. Its kernels may outlive its tensor, so the
    use ends with a fence. It may also destroy its stream at any time: unless we hold that stream, the only
    safe fence is one for the whole device.
    """

    def __init__(self, storage: Storage, consumer: Stream) -> None:
        self._pin = storage.pin  # See Note [Holding].
        consumer.claim(storage)
        lasting = consumer.lasting()
        fence = partial(DeviceFence, consumer.device) if lasting is None else partial(Fence, lasting)
        storage.external_users[id(self)] = lambda ours: ours.wait_for(fence())
        # This keeps the Storage out of any cycle that this object dies in. See Note [Cycles].
        weakref.finalize(self, _end, storage, fence, id(self), this_process()).atexit = False


def _end(storage: Storage, new_fence: Callable[[], Fence], key: int, process: Process) -> None:
    if not process.forked:
        fences, last = storage.fences, new_fence()
        covers_all = isinstance(last, DeviceFence)
        earlier = [
            fence
            for fence in list(fences)
            if fence.device == last.device and (covers_all or fence.stream == last.stream)
        ]
        fences.add(last)
        fences.difference_update(earlier)
        del storage.external_users[key]
