"""The least time that each entry of a tape could take, by the roofline (Williams et al., 2009)."""

from collections.abc import Sequence

from jaxaccel.runtime.peak import Peak
from jaxaccel.tape.entries import Entry


def least_seconds(entries: Sequence[Entry], peak: Peak) -> list[float]:
    """Returns each entry's time on the roofline: the longer of the times for its FLOPs and for its unavoidable bytes.

    A matmul moves all its bytes. The rest of a layer is taken to be fused: it reads once what comes from outside the
    layer, and writes what is read outside. A loop of unknown length counts once.
    """
    layers = [(entry.scope, entry.phase) for entry in entries]
    produced_in = {value.id: layer for entry, layer in zip(entries, layers, strict=True) for value in entry.outputs}
    reads = {(value.id, layer) for entry, layer in zip(entries, layers, strict=True) for value in entry.inputs}
    read_at_all = {id for id, _ in reads}
    read_outside = {id for id, layer in reads if produced_in.get(id) != layer}
    counted = set()
    seconds = []
    for entry, layer in zip(entries, layers, strict=True):
        moved = sum(x.nbytes for x in entry.outputs if x.id in read_outside or x.id not in read_at_all)
        for value in entry.inputs:
            if produced_in.get(value.id) != layer and (value.id, layer) not in counted:
                counted.add((value.id, layer))
                moved += value.nbytes
        moved = entry.bytes_once if entry.kind == "matmul" else min(moved, entry.bytes_once)
        once = max((entry.flops_once or 0) / peak.flops, moved / peak.bandwidth)
        seconds.append(once * (1 if entry.repeats is None else entry.repeats))
    return seconds
