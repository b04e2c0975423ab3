"""A pytest plug-in for Wine, which leaves the linker one small hole that is gigabytes from the next.

A program's arrays can do the same. A kernel that found its constants by 32-bit offsets would then crash.
"""

import ctypes

from llvmlite.binding import JITLibraryBuilder

HOLE = 2**16  # the least that Windows hands out; Wine gives addresses under 4 GB first
RESERVE, RELEASE, NO_ACCESS = 0x2000, 0x8000, 1

system = ctypes.WinDLL("kernel32")
system.VirtualAlloc.restype = ctypes.c_void_p
link, taken = JITLibraryBuilder.link, []


def link_in_a_crowd(*args):
    while (address := system.VirtualAlloc(None, ctypes.c_size_t(HOLE), RESERVE, NO_ACCESS)) < 2**32:
        taken.append(address)
    system.VirtualFree(ctypes.c_void_p(taken.pop(0)), ctypes.c_size_t(0), RELEASE)
    return link(*args)


JITLibraryBuilder.link = link_in_a_crowd
