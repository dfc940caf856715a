"""Run every step of the GPU benchmark on an emulated GPU, at tiny sizes. Ignore its timings."""

from . import gpu
from .measure import import_emulator


def generate_tables():
    import_emulator().install(multiprocessors=1)
    return gpu.generate_tables()
