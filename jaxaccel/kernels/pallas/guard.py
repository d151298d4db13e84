"""Letting a Pallas kernel into a program only once it has passed a trial on the device."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jaxlib
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxaccel.display.terminal import warn
from jaxaccel.kernels.pallas import cache, trial
from jaxaccel.kernels.pallas.samples import Function
from jaxaccel.kernels.pallas.trial import Call, Verdict

_CACHED_OUTCOMES = ("right", "slower", "wrong")
"""The outcomes that are kept on disk. The cause of a failure may pass."""

_verdicts: dict[str, Verdict] = {}
_warned: set[tuple[str, str]] = set()
_TRIAL_LOCK = threading.Lock()
"""Trials at the same time would spoil each other's timing."""


def local_device(platform: str) -> Any:
    """Returns a device of this process like the one that is being lowered for, or None if that chip is absent."""
    if platform not in ("cuda", "tpu"):
        return None
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return None
    if abstract := jax.sharding.get_abstract_mesh().abstract_device:
        devices = [device for device in devices if device.device_kind == abstract.device_kind]
    default = get_default_device()
    return default if default in devices else next(iter(devices), None)


def versions(device: Any) -> dict[str, str]:
    """Returns the versions of what a verdict on this device depends on, by name."""
    try:
        version = importlib.metadata.version("jaxaccel")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    runtime = " ".join(device.client.platform_version.split())
    return {"jaxaccel": version, "jax": jax.__version__, "jaxlib": jaxlib.__version__, "runtime": runtime}


@dataclasses.dataclass(frozen=True, eq=False)
class Guarded:
    """A function of a kernel's operands that becomes the kernel if that passes its trial, and else the XLA path.

    It is traced as a primitive, and the choice is made when that is lowered. Code that XLA partitions is traced at the
    shapes of the whole arrays too, but is lowered only at those of a shard.

    Attributes:
      name: the name of the kernel's primitive.
      pallas: the kernel, as a function of the operands.
      xla: the reference, as a function of the operands and `params`.
      params: the primitive's own parameters.
      device: the device on which the trial runs.
      timed: whether a kernel that is right must also keep up with XLA.
    """

    name: str
    pallas: Function
    xla: Function
    params: Mapping[str, Any]
    device: Any
    timed: bool

    def __call__(self, *operands: jax.Array) -> jax.Array:
        """Binds the primitive whose lowering chooses between the two."""
        result: jax.Array = _primitive.bind(*operands, guarded=self)
        return result

    def through_xla(self, *operands: jax.Array) -> jax.Array:
        """Returns the result of the XLA path."""
        return self.xla(*operands, **self.params)


def _abstract_eval(first: Any, *_: Any, guarded: Guarded) -> Any:
    return first.update(shape=(*first.shape[:-1], guarded.params.get("width", first.shape[-1])), weak_type=False)


def _lower(ctx: Any, *operands: Any, guarded: Guarded) -> Any:
    is_empty = not all(aval.size for aval in (*ctx.avals_in, *ctx.avals_out))
    fn = guarded.pallas if is_empty or _passes(guarded, ctx.avals_in) else guarded.through_xla
    return mlir.lower_fun(fn, multiple_results=False)(ctx, *operands)


def _passes(guarded: Guarded, avals: Any) -> bool:
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    call = Call(guarded.name, guarded.pallas, guarded.xla, types, guarded.params)
    # Processes must compile the same program, and cannot confer here, as not all need be lowering it. So they go
    # only by what is the same for all: not by times, by their own disks, or by the memory that happens to be free.
    is_one_process = jax.process_count() == 1
    find = functools.partial(
        _verdict, call, guarded.device, timed=guarded.timed and is_one_process, on_disk=is_one_process
    )
    with _TRIAL_LOCK:
        verdict = trial.apart(guarded.device, find)
    if verdict.outcome == "out of memory" and not is_one_process:
        raise RuntimeError(
            f"{verdict.title}: the Pallas kernel {_describe_fault(verdict)}, and the other processes may not find the "
            "same; free some memory, or name an implementation"
        )
    if verdict.outcome != "right" and (call.name, verdict.outcome) not in _warned:
        _warned.add((call.name, verdict.outcome))
        warn(
            f"{verdict.title} runs through XLA: on {guarded.device.device_kind} the Pallas kernel "
            f"{_describe_fault(verdict)}. "
            "Other shapes may do so without a warning; `jaxaccel devices --check` prints a report"
        )
    return verdict.outcome == "right"


def _verdict(call: Call, device: Any, *, timed: bool, on_disk: bool) -> Verdict:
    """Returns the verdict that this process or an earlier one has reached, or else that of a new trial."""
    try:
        # The jaxpr holds the shapes and the schedule, so what `autotune` finds later gets a trial of its own.
        program = re.sub(r" at 0x[0-9a-f]+", "", str(jax.make_jaxpr(call.pallas)(*call.types)))
    except Exception as error:
        return Verdict.of_exception(call.name, error)
    facts = program, sorted(call.params.items()), device.device_kind, versions(device), timed
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    if key not in _verdicts:
        verdict = cache.read_verdict(key) if on_disk else None
        if verdict is None:
            verdict = trial.judge(call, timed=timed)
            if on_disk and verdict.outcome in _CACHED_OUTCOMES:
                cache.write_verdict(key, verdict)
        _verdicts[key] = verdict
    return _verdicts[key]


def _describe_fault(verdict: Verdict) -> str:
    if verdict.outcome == "slower" and verdict.seconds and verdict.xla_seconds:
        return f"is slower, by {verdict.seconds / verdict.xla_seconds:.2f} times"
    if verdict.outcome == "wrong":
        return f"is wrong, with {verdict.error:.3g} times the error that rounding explains"
    what = "ran out of memory in its check" if verdict.outcome == "out of memory" else "failed"
    return f"{what} ({verdict.failure})"


_primitive = Primitive("guarded_kernel")
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
