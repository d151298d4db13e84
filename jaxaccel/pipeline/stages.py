"""Stages: each function here returns a pure function from `Graph` to `Graph`, which appends events to it."""

import collections
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxaccel.calibration.examples import listed
from jaxaccel.display.units import format_count
from jaxaccel.formats import trees
from jaxaccel.pipeline import planning, validation
from jaxaccel.pipeline import settings as known
from jaxaccel.pipeline.graph import BYTES, EXACT, FLOPS, FORMAT, REASON, Calibration, Graph, as_json, with_events
from jaxaccel.tape.record import totals_of
from jaxaccel.training.exchange import Method, name_of

__all__ = ["audit", "calibrate", "cost", "fingerprint", "fuse", "inference", "training", "validate"]

Stage = Callable[[Graph], Graph]

_NO_MATRIX = "the function uses no matrix of its first argument, and weights that it closes over are not seen"


def validate() -> Stage:
    """Raises `ValueError` for a malformed graph, settings that contradict each other, or an edit with no effect."""

    def stage(graph: Graph) -> Graph:
        validation.check(graph)
        return graph.with_event("validate.passed", "debug", f"{len(graph.nodes)} nodes and {len(graph.edges)} edges")

    return stage


def inference(
    weights: str = "auto",
    *,
    rules: Mapping[str, str | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: str | None = None,
    tolerance: float | None = None,
    batch_size: int | None = None,
    batch_axes: int | Sequence[int | None] | None = None,
    kv_cache: bool | None = None,
    max_seq_len: int | None = None,
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    max_bytes: int | None = None,
) -> Stage:
    """Plans a format for each weight, and sets up how the function will run. A later one replaces an earlier one.

    Args:
      weights: a packed format; `"float32"`, `"bfloat16"` or `"float16"`, which cast; or `"auto"`, which is ternary
        where that loses nothing and otherwise int8, backed off until it adds under 5% to the output's error on the
        example. Embedding tables get no less than int8 from it.
      rules: from a glob over parameter paths to the format for those that it matches, or to None to leave them.
        The first rule that matches holds.
      exclude: globs of parameters to leave as they are, whatever the rules say.
      activations: `"int8"` or `"float"` for every weight, as for `matmul`. By default they are int8 until backed off.
      tolerance: the largest relative error of the output on the example. The weights most at fault get float
        activations or finer formats until it holds.
      batch_size: batches of any length run in pieces of this size, through one compiled program.
      batch_axes: the batch axis of every argument after the parameters, or an axis or None for each positional one.
        The default is 0.
      kv_cache: for `text_generation`: False keeps no keys and values, and reads the whole text for each token.
      max_seq_len: for `text_generation`: the most tokens that a prompt and its answer may have together.
      donate_argnums: as for `jax.jit`, with the parameters as number 0. A donated cache is updated in place. Of
        the parameters, only the NNX variables that a call replaces are donated.
      donate_argnames: as for `jax.jit`.
      max_bytes: the most that all the parameters may take. The builder gives each weight that no rule names the format,
        from 4 bits to its own floats, that leaves the least error within this size.
    """
    axes = tuple(batch_axes) if isinstance(batch_axes, Sequence) else batch_axes
    rule_pairs, excluded = tuple((rules or {}).items()), trees.as_globs(exclude)
    numbers = tuple(donate_argnums) if isinstance(donate_argnums, Iterable) else (donate_argnums,)
    names = (donate_argnames,) if isinstance(donate_argnames, str) else tuple(donate_argnames)
    if isinstance(max_bytes, float) and max_bytes.is_integer():  # as 100e6 is
        max_bytes = int(max_bytes)
    running = batch_size, axes, kv_cache, max_seq_len, numbers, names
    settings = known.Inference(weights, rule_pairs, excluded, activations, tolerance, *running, max_bytes)

    def stage(graph: Graph) -> Graph:
        decisions = planning.decide(graph, settings)
        nodes = [
            node
            if node.path not in decisions
            else node.with_metadata({FORMAT: decisions[node.path].format, REASON: decisions[node.path].reason})
            for node in graph.nodes
        ]
        graph = _with_settings(graph, "inference", settings).replace(nodes=nodes, planned_for=settings.planning)
        counts = collections.Counter(graph.plan.values())
        summary = ", ".join(f"{count} as {format}" for format, count in sorted(counts.items())) or "none"
        graph = with_events(
            graph, (("inference.ignored", "warning", d.warning) for d in decisions.values() if d.warning)
        )
        return graph.with_event("inference.planned", "info", f"weights to convert: {summary}")

    return stage


def calibrate(
    examples: Iterable[Any], *, rotate: bool = True, max_tokens: int | None = None, progress: bool | None = None
) -> Stage:
    """Makes the builder round each weight against the inputs that it multiplies. A later one replaces an earlier one.

    One example in eight is held out, for `tolerance` and the report's error.

    Args:
      examples: tuples of the arguments after the parameters, like the function's own example but of any sizes. If that
        has keyword arguments, a tuple may end with a dict of them. For a text model, they are strings.
      rotate: whether a weight may be stored after a Hadamard transform of its inputs, where that loses less.
      max_tokens: for a text model, how many tokens to take from all over the texts. The default is 24,576.
      progress: whether to show a bar on standard error. By default a function has one if that is a terminal, and a
        text model follows its loader.

    Returns:
      The stage.
    """
    settings = known.Calibrate(rotate, max_tokens, progress)
    calibration = Calibration(listed(examples))

    def stage(graph: Graph) -> Graph:
        graph = _with_settings(graph, "calibrate", settings).replace(calibration=calibration)
        return graph.with_event("calibrate.planned", "info", f"{len(calibration.items)} examples to calibrate on")

    return stage


def fuse(patterns: str | Iterable[str] = known.Fuse.patterns) -> Stage:
    """Lets the builder replace patterns with native calls whenever it traces. A later one replaces an earlier one.

    Args:
      patterns: any of `"attention"`, `"convolutions"`, `"products"`, which are packed products with the steps around
        them, and `"norms"`.

    Returns:
      The stage. Without it, every equation runs on its own.
    """
    settings = known.Fuse((patterns,) if isinstance(patterns, str) else tuple(patterns))

    def stage(graph: Graph) -> Graph:
        message = f"patterns to fuse: {', '.join(settings.patterns) or 'none'}"
        return _with_settings(graph, "fuse", settings).with_event("fuse.planned", "info", message)

    return stage


def training(
    ratio: float,
    *,
    method: Method = "powersgd",
    seed: int | None = 0,
    deterministic: bool = False,
    mixed_precision: str | None = None,
    warmup_steps: int = 0,
    local_steps: int | None = None,
    dense: str | Iterable[str] = (),
    catch_up: bool = False,
    max_bytes: int | None = None,
) -> Stage:
    """Sets up data-parallel training, for `build_train_step`. A later one replaces an earlier one.

    Args:
      ratio: the share of the float32 gradient's bytes that a worker may send per step, in (0, 1].
      method: `"powersgd"`, `"topk"`, `"ternary"`, `"rotated"`, `"vsa"`, or a subclass of `Compressor`.
      seed: for the method's random choices. None draws a new one for each step that is built.
      deterministic: whether the same seed must give the same bits. It needs a seed, and on a GPU it rules out the
        kernels that sum in a varying order.
      mixed_precision: None, `"bfloat16"` or `"float16"`.
      warmup_steps: how many steps at the start send the gradient whole.
      local_steps: the period of `jaxaccel.local_steps`, or None to exchange gradients in every step.
      dense: globs of parameters that are always sent whole, out of the same budget.
      catch_up: as for `jaxaccel.local_steps`.
      max_bytes: as for `fit_memory`, for the loss and its gradient on one worker's share of the batch. The optimizer's
        state comes on top.
    """
    globs = trees.as_globs(dense)
    settings = known.Training(
        ratio, method, seed, deterministic, mixed_precision, warmup_steps, local_steps, globs, catch_up, max_bytes
    )

    def stage(graph: Graph) -> Graph:
        for glob in globs:
            trees.matching(glob, [parameter.path for parameter in graph.parameters])
        message = f"{name_of(method)} at {ratio:g} of the gradient's bytes"
        message += f", exchanged once in {local_steps} steps" if local_steps else ""
        message += f", with a backward pass of at most {max_bytes} bytes" if max_bytes else ""
        return _with_settings(graph, "training", settings).with_event("training.planned", "info", message)

    return stage


def audit() -> Stage:
    """Reports how many nodes are accelerated and why each other one is not, with a warning if none is."""

    def stage(graph: Graph) -> Graph:
        left = [node for node in graph.nodes if FORMAT not in node.metadata]
        matrices = {p.path: math.prod(p.shape) for p in graph.parameters if sum(size > 1 for size in p.shape) > 1}
        events = []
        for node in left:
            reason = node.metadata.get(REASON, "no stage gave it a format")
            message = "uses no parameter" if node.path is None else f"leaves {node.path} as it is: {reason}"
            # Biases and plain arithmetic would drown out the matrices.
            level = "info" if node.path in matrices else "debug"
            events.append(("audit.skipped", level, f"node {node.id} {message}"))
        count, total = len(graph.nodes) - len(left), len(graph.nodes)
        events.append(("audit.summary", "info", f"{count} of {total} nodes are accelerated"))
        if count == 0:
            sizes = [0 if node.path is None else matrices.get(node.path, 0) for node in left]
            why = events[sizes.index(max(sizes))][2] if any(sizes) else _NO_MATRIX
            events.append(("audit.nothing", "warning", f"no node is accelerated: {why}"))
        return with_events(graph, events)

    return stage


def cost() -> Stage:
    """Writes each node's "cost.flops" and "cost.bytes", for all its repeats and with float weights, as a tape counts.

    "cost.exact" is False where some of the cost is unknown.
    """

    def stage(graph: Graph) -> Graph:
        if len(graph.program.work) < len(graph.program.nodes):
            raise ValueError("cost: the graph of a pickled function has lost its equations; call trace_graph again")
        work = dict(enumerate(graph.program.work))
        totals = totals_of([(work.get(node.id, ()), node.repeats) for node in graph.nodes])
        nodes = [
            node.with_metadata({FLOPS: total.known_flops, BYTES: total.known_bytes, EXACT: not total.unknown})
            for node, total in zip(graph.nodes, totals, strict=True)
        ]
        message = format_count(sum(total.known_flops for total in totals), "FLOP")
        message += ", and more that is unknown" if any(total.unknown for total in totals) else ""
        return graph.replace(nodes=nodes).with_event("cost.counted", "info", message)

    return stage


def fingerprint() -> Stage:
    """Sets `graph.fingerprint` to a SHA-256 over the equations, the nodes, the parameters' shapes and the settings.

    It is the same in every process with one version of JAX and of the model's libraries.
    """

    def stage(graph: Graph) -> Graph:
        digest = hashlib.sha256(
            as_json([graph.nodes, graph.parameters, graph.digest, graph.settings]).encode()
        ).hexdigest()
        return graph.replace(fingerprint=digest).with_event("fingerprint.computed", "debug", digest)

    return stage


def inference_settings(graph: Graph) -> known.Inference:
    """For builders. It validates again, since a stage of a user's own may have come last."""
    if "inference" not in graph.settings:
        raise ValueError("the graph has no plan: run stages.inference or inference_pipeline on it first")
    validation.check(graph)
    return known.Inference(**graph.settings["inference"])


def training_settings(graph: Graph) -> known.Training:
    if "training" not in graph.settings:
        raise ValueError("the graph has no settings for training: run stages.training or training_pipeline on it first")
    validation.check(graph)
    return known.Training(**graph.settings["training"])


def _with_settings(
    graph: Graph, name: str, settings: known.Inference | known.Calibrate | known.Fuse | known.Training
) -> Graph:
    graph = graph.replace(settings={**graph.settings, name: known.as_entry(settings)})
    validation.check_settings(graph)
    return graph
