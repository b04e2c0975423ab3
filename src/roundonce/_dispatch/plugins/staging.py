"""Moving a plan's views between a plug-in's device and the host."""

import numpy as np

from roundonce._arrays import Frontend, frontend_of
from roundonce._arrays import numpy as numpy_frontend
from roundonce._core.views import View, numpy_address
from roundonce._dispatch.plugins.protocol import Buffer

HOST = "cpu"


def as_buffer(view: View, device: str) -> Buffer:
    return Buffer(view.address, view.shape, view.strides, view.dtype.name, device, view.owner)


def as_numpy(view: View) -> np.ndarray:
    return as_buffer(view, HOST).numpy()


def frontend_on_device(view: View) -> Frontend | None:
    """Return None for a view on the host."""
    frontend = frontend_of(view.owner)
    return frontend if frontend is not None and frontend.device(view.owner) != HOST else None


def on_host(view: View) -> View:
    """Return the view, or a copy on the host with the same strides."""
    frontend = frontend_on_device(view)
    if frontend is None:
        return view
    # A framework copies only whole arrays, and may close their gaps, so the owner's layout is built again.
    whole = frontend.view(view.owner, "an operand")
    low, high = whole.byte_range() if whole.size else (whole.address, whole.address)
    memory = np.empty(high - low, np.uint8)
    mirror = whole._replace(address=numpy_address(memory) + whole.address - low, owner=memory)
    copy = frontend.view(frontend.to_device(view.owner, HOST), "an operand")
    mirror.bits()[...] = copy.bits()
    return view._replace(address=mirror.address + view.address - whole.address, owner=memory)


def write_back(view: View, copy: View) -> None:
    """Store what `on_host` returned for a view."""
    if frontend := frontend_on_device(view):
        whole = frontend.view(view.owner, "out")
        mirror = whole._replace(address=copy.address + whole.address - view.address, owner=copy.owner)
        frontend.assign(view.owner, frontend.from_numpy(as_numpy(mirror).copy(), frontend.device(view.owner)))


def beside(array: np.ndarray, view: View) -> View:
    """Return a NumPy array's contents on the device that a view is on."""
    if frontend := frontend_on_device(view):
        return frontend.view(frontend.from_numpy(array, frontend.device(view.owner)), "rows")
    return numpy_frontend.view(array, "rows")
