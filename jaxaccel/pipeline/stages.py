"""The stages. Each function here returns a pure function from `Graph` to `Graph`, which also appends events."""

import collections
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from jaxaccel.calibration.examples import as_items
from jaxaccel.display.units import format_count
from jaxaccel.formats import trees
from jaxaccel.formats.spec import Activations
from jaxaccel.pipeline import planning, validation
from jaxaccel.pipeline.graph import (
    BYTES,
    EXACT,
    FLOPS,
    FORMAT,
    REASON,
    Calibration,
    Event,
    Graph,
    Level,
    as_json,
    with_events,
)
from jaxaccel.pipeline.settings import Calibrate, Fuse, Inference, Training, Weights, as_entry
from jaxaccel.tape.record import totals_of
from jaxaccel.tracing.fusion.replace import Pattern
from jaxaccel.training.exchange import Method, name_of
from jaxaccel.training.precision import HalfPrecision

__all__ = ["audit", "calibrate", "cost", "fingerprint", "fuse", "inference", "training", "validate"]

Stage = Callable[[Graph], Graph]

_ALL_PATTERNS: tuple[Pattern, ...] = get_args(Pattern)
_NO_MATRIX = "the function uses no matrix of its first argument, and weights that it closes over are not seen"


def validate() -> Stage:
    """Makes a stage that checks a graph. The builders run the same checks.

    Returns:
      The stage. It raises `ValueError` for a malformed graph, for settings that contradict each other, and for an edit
      that would have no effect.
    """

    def stage(graph: Graph) -> Graph:
        validation.check(graph)
        return graph.with_event("validate.passed", "debug", f"{len(graph.nodes)} nodes and {len(graph.edges)} edges")

    return stage


def inference(
    weights: Weights = "auto",
    *,
    rules: Mapping[str, Weights | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: Activations | None = None,
    tolerance: float | None = None,
    batch_size: int | None = None,
    batch_axes: int | Sequence[int | None] | None = None,
    kv_cache: bool | None = None,
    max_seq_len: int | None = None,
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    max_bytes: int | None = None,
) -> Stage:
    """Makes a stage that plans a format for each weight, and sets up how the function will run.

    Args:
      weights: a packed format, a float dtype to store the weights in, or `"auto"`. That picks ternary where it is
        lossless and int8 elsewhere, and backs off until those weights add under 5% to the output's error on the
        example. Embedding tables get at least 8 bits unless a rule says otherwise.
      rules: maps a glob over parameter paths to the format of the matches, or to None to leave them as they are. The
        first rule that matches wins.
      exclude: globs of parameters to leave as they are, whatever the rules say.
      activations: `"int8"` or `"float"` for every weight, as for `matmul`. By default they are int8 until backed off.
      tolerance: the largest relative error of the output on the example. The weights that cause the most error get
        float activations or finer formats until it holds.
      batch_size: runs batches of any length in chunks of this size, through one compiled program.
      batch_axes: the batch axis of every argument after the parameters, or an axis or None for each positional one.
        The default is 0.
      kv_cache: for `text_generation` only. False keeps no keys and values, and reads the whole text for each token.
      max_seq_len: for `text_generation` only. The most tokens that a prompt and its answer may have together.
      donate_argnums: as for `jax.jit`, with the parameters as number 0. A donated cache is updated in place. Of
        the parameters, only the NNX variables that a call replaces are donated.
      donate_argnames: as for `jax.jit`.
      max_bytes: a size for all the parameters. The builder chooses a format for each weight that no rule names, from 4
        bits up to its floats, so as to minimize the output's error within this size.

    Returns:
      The stage. It replaces the plan and the settings of an earlier `inference` stage.

    Raises:
      ValueError: if a setting is out of its range.
      TypeError: if `rules` is not a mapping, or a glob is not a string.
    """
    if isinstance(max_bytes, float) and max_bytes.is_integer():  # such as 100e6
        max_bytes = int(max_bytes)
    rules = rules or {}
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must map each glob to a format, as in {{'*/kernel': 'int4'}}, not {rules!r:.80}")
    settings = Inference(
        weights=weights,
        rules=tuple(zip(trees.as_globs("rules", rules.keys()), rules.values(), strict=True)),
        exclude=trees.as_globs("exclude", exclude),
        activations=activations,
        tolerance=tolerance,
        batch_size=batch_size,
        batch_axes=tuple(batch_axes) if isinstance(batch_axes, Sequence) else batch_axes,
        kv_cache=kv_cache,
        max_seq_len=max_seq_len,
        donate_argnums=tuple(donate_argnums) if isinstance(donate_argnums, Iterable) else (donate_argnums,),
        donate_argnames=(donate_argnames,) if isinstance(donate_argnames, str) else tuple(donate_argnames),
        max_bytes=max_bytes,
    )

    def stage(graph: Graph) -> Graph:
        decisions = planning.decide(graph, settings)
        nodes = []
        for node in graph.nodes:
            if node.path in decisions:
                decision = decisions[node.path]
                node = node.with_metadata({FORMAT: decision.format, REASON: decision.reason})
            nodes.append(node)
        graph = _with_settings(graph, "inference", settings).replace(nodes=nodes, planned_for=settings.planning)
        counts = collections.Counter(graph.plan.values())
        summary = ", ".join(f"{count} as {format}" for format, count in sorted(counts.items())) or "none"
        events = [Event("inference.ignored", "warning", d.warning) for d in decisions.values() if d.warning]
        events.append(Event("inference.planned", "info", f"weights to convert: {summary}"))
        return with_events(graph, events)

    return stage


def calibrate(
    examples: Iterable[Any], *, rotate: bool = True, max_tokens: int | None = None, progress: bool | None = None
) -> Stage:
    """Makes a stage after which the builder rounds each weight against the inputs that it multiplies.

    One example in eight is held out, for `tolerance` and the report's error.

    Args:
      examples: tuples of the arguments after the parameters, like the function's own example but of any sizes. If that
        has keyword arguments, a tuple may end with a dict of them. For a text model, they are strings.
      rotate: whether a weight may be stored after a Hadamard transform of its inputs, where that loses less.
      max_tokens: for a text model only. How many tokens to sample from the texts, by default 24,576.
      progress: whether to show a bar on standard error. By default a function has one if that is a terminal, and a
        text model follows its loader.

    Returns:
      The stage. It replaces the data and the settings of an earlier `calibrate` stage.

    Raises:
      TypeError: if `examples` is one array, string or mapping rather than an iterable of examples.
      ValueError: if there are no examples, or `max_tokens` is under 2.
    """
    settings = Calibrate(rotate, max_tokens, progress)
    calibration = Calibration(as_items(examples))

    def stage(graph: Graph) -> Graph:
        graph = _with_settings(graph, "calibrate", settings).replace(calibration=calibration)
        return graph.with_event("calibrate.planned", "info", f"{len(calibration.items)} examples to calibrate on")

    return stage


def fuse(patterns: Pattern | Iterable[Pattern] = _ALL_PATTERNS) -> Stage:
    """Makes a stage that lets the builder replace patterns of equations with native calls. Without it, none is fused.

    Args:
      patterns: any of `"attention"`, `"convolutions"`, `"products"` and `"norms"`. `"products"` are packed matmuls
        with the elementwise operations around them. The default is all four.

    Returns:
      The stage. It replaces the patterns of an earlier `fuse` stage.

    Raises:
      ValueError: if a pattern is unknown.
    """
    settings = Fuse((patterns,) if isinstance(patterns, str) else tuple(patterns))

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
    mixed_precision: HalfPrecision | None = None,
    warmup_steps: int = 0,
    local_steps: int | None = None,
    dense: str | Iterable[str] = (),
    catch_up: bool = False,
    max_bytes: int | None = None,
) -> Stage:
    """Makes a stage that sets up data-parallel training, for `build_train_step`.

    Args:
      ratio: the share of the float32 gradient's bytes that a worker may send per step, in (0, 1].
      method: `"powersgd"`, `"topk"`, `"ternary"`, `"rotated"`, `"vsa"`, or a subclass of `Compressor`.
      seed: the seed of the method's random choices. None draws a new one for each step function that is built.
      deterministic: whether the same seed must produce the same bits. It needs a seed, and on a GPU it rules out the
        kernels that sum in a varying order.
      mixed_precision: the dtype of the operands of matmuls and convolutions. None leaves them as they are.
      warmup_steps: how many steps at the start send the gradient uncompressed.
      local_steps: the period of `jaxaccel.local_steps`, or None to exchange gradients in every step.
      dense: globs of parameters that are always sent uncompressed, out of the same budget.
      catch_up: as for `jaxaccel.local_steps`.
      max_bytes: as for `fit_memory`, for the loss and its gradient on one worker's share of the batch. The optimizer's
        state comes on top.

    Returns:
      The stage. It replaces the settings of an earlier `training` stage.

    Raises:
      ValueError: if a setting is out of its range.
      TypeError: if `ratio` is an array, or a glob is not a string.
    """
    globs = trees.as_globs("dense", dense)
    settings = Training(
        ratio, method, seed, deterministic, mixed_precision, warmup_steps, local_steps, globs, catch_up, max_bytes
    )

    def stage(graph: Graph) -> Graph:
        for glob in globs:
            trees.matching(glob, [parameter.path for parameter in graph.parameters])
        message = f"{name_of(method)} at {ratio:g} of the gradient's bytes"
        if local_steps:
            message += f", exchanged once in {local_steps} steps"
        if max_bytes:
            message += f", with a backward pass of at most {max_bytes} bytes"
        return _with_settings(graph, "training", settings).with_event("training.planned", "info", message)

    return stage


def audit() -> Stage:
    """Makes a stage that reports how many nodes are accelerated, and why each of the others is not.

    Returns:
      The stage. It only appends events, among them a warning if no node is accelerated.
    """

    def stage(graph: Graph) -> Graph:
        skipped = [node for node in graph.nodes if FORMAT not in node.metadata]
        matrices = {p.path: math.prod(p.shape) for p in graph.parameters if sum(size > 1 for size in p.shape) > 1}
        events = []
        for node in skipped:
            reason = node.metadata.get(REASON, "no stage gave it a format")
            message = "uses no parameter" if node.path is None else f"leaves {node.path} as it is: {reason}"
            # Biases and plain arithmetic would drown out the matrices.
            level: Level = "info" if node.path in matrices else "debug"
            events.append(Event("audit.skipped", level, f"node {node.id} {message}"))
        accelerated = len(graph.nodes) - len(skipped)
        events.append(Event("audit.summary", "info", f"{accelerated} of {len(graph.nodes)} nodes are accelerated"))
        if accelerated == 0:
            sizes = [0 if node.path is None else matrices.get(node.path, 0) for node in skipped]
            why = events[sizes.index(max(sizes))].message if any(sizes) else _NO_MATRIX
            events.append(Event("audit.nothing", "warning", f"no node is accelerated: {why}"))
        return with_events(graph, events)

    return stage


def cost() -> Stage:
    """Makes a stage that counts each node's FLOPs and bytes as a tape does, with float weights and for all its repeats.

    Returns:
      The stage. It writes `"cost.flops"` and `"cost.bytes"` in each node's metadata, and `"cost.exact"`, which is False
      where some of the cost is unknown. It raises `ValueError` for the graph of a pickled function, which has no
      equations.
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
    """Makes a stage that hashes the equations, the nodes, the parameters' shapes and the settings.

    Returns:
      The stage. It sets `graph.fingerprint` to a SHA-256, which is the same in every process that has the same
      versions of JAX and of the model's libraries.
    """

    def stage(graph: Graph) -> Graph:
        described = as_json([graph.nodes, graph.parameters, graph.digest, graph.settings])
        digest = hashlib.sha256(described.encode()).hexdigest()
        return graph.replace(fingerprint=digest).with_event("fingerprint.computed", "debug", digest)

    return stage


def inference_settings(graph: Graph) -> Inference:
    """Returns a graph's inference settings for a builder. It validates again, since a user's stage may come last."""
    if "inference" not in graph.settings:
        raise ValueError("the graph has no plan: run stages.inference or inference_pipeline on it first")
    validation.check(graph)
    return Inference(**graph.settings["inference"])


def training_settings(graph: Graph) -> Training:
    """Returns a graph's training settings for a builder. It validates again, since a user's stage may come last."""
    if "training" not in graph.settings:
        raise ValueError("the graph has no settings for training: run stages.training or training_pipeline on it first")
    validation.check(graph)
    return Training(**graph.settings["training"])


def _with_settings(graph: Graph, name: str, settings: Inference | Calibrate | Fuse | Training) -> Graph:
    graph = graph.replace(settings={**graph.settings, name: as_entry(settings)})
    validation.check_settings(graph)
    return graph
