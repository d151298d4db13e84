"""Pallas kernels for GPUs and TPUs. Pallas itself is imported only when one of them is lowered."""
