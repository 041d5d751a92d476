"""Device memory that another process allocated."""

from tensorbind.errors import ArgumentError
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.storage import Storage
from tensorbind.place import Place

HANDLE_BYTES = 64


def open_ipc(raw_handle: bytes, device_id: int) -> Storage:
    """Map the allocation that a CUDA IPC handle names. No copy; it is unmapped with its last holder."""
    if len(raw_handle) != HANDLE_BYTES:
        raise ArgumentError(
            f"A CUDA IPC handle has {HANDLE_BYTES} bytes, but this one has {len(raw_handle)}. "
            "Pass the bytes that cudaIpcGetMemHandle gave."
        )
    place = Place("cuda", device_id)
    driver().check_device(device_id)
    address, size = driver().open_ipc(device_id, raw_handle)
    return Storage.adopt(address, size, place, lambda: driver().close_ipc(device_id, address))
