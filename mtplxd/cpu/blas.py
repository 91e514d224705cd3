"""Gives training a fast matrix product. MLX's Linux wheel bundles the slow reference BLAS."""

import ctypes

from mtplxd.cpu.library import active, native, threads


def use_fast_blas() -> None:
    """Make MLX use OpenBLAS. It must have been imported with RTLD_LAZY, and not yet multiplied.

    It then looks `cblas_sgemm` up at its first call, and takes one that is global by then. The
    OpenBLAS wheel exports it under another name, so the extension forwards to it.
    """
    if not active():
        return
    import scipy_openblas32

    openblas = ctypes.CDLL(f"{scipy_openblas32.get_lib_dir()}/libscipy_openblas.so")
    openblas.scipy_openblas_set_num_threads(threads())
    forwarder = ctypes.CDLL(native().__file__, mode=ctypes.RTLD_GLOBAL)
    forwarder.mtplx_forward_sgemm(openblas.scipy_cblas_sgemm)
