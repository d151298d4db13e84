"""A target that calls each native entry point directly, with shapes, dtypes and attributes that Python would refuse."""

import ctypes
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.spec import FORMATS, PANEL, panel_count
from jaxaccel.kernels.assembler import assemble
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.programs import ARITIES, REDUCTIONS, Step
from tests.fuzz.harness import Refused
from tests.fuzz.mutations import FLOATS

SMALL = [1, 1, 2, 3, 7, 16, 33, 64, 129, 257]
HUGE = [2**16 + 1, 2**20, 2**31, 2**32 + 1, 2**40, 2**56]
DTYPES = ["float32", "float16", "bfloat16", "int32", "uint16", "int8", "bool"]
MAX_ELEMENTS = 1 << 22

jax.devices()  # Its threads are not counted against the first case's memory.


def _weight(format, inputs, outputs, stack):
    spec = FORMATS[format]
    panels = [*stack, panel_count(outputs)]
    codes, scales = ([*panels, rows, PANEL] for rows in (spec.code_rows(inputs), spec.scale_rows(inputs)))
    return [("int32", codes), ("uint16", scales), ("int32", stack)]


# Each gives a call that is in order: operands, results and attributes. An operand may say what its integers are.
def _matmul(random, size):
    format = random.choice(list(FORMATS))
    mode = random.choice(["int8", "float", "transposed"])
    widths = size(), size()
    stack, picks = ([size(3) for _ in range(random.randrange(2))] for _ in range(2))
    lead = [*picks, size()]
    x, out = widths[:: -1 if mode == "transposed" else 1]
    operands = [("float32", [*lead, x]), *_weight(format, *widths, stack), ("int32", picks, math.prod(stack) - 1)]
    return operands, [("float32", [*lead, out])], {"format": format, "mode": mode}


def _program(random, operands, rows, width, after_product):
    """The words of a random program. Its operands are appended to `operands`."""
    steps = [Step("product") if after_product else Step("constant", constant=2.0)]
    for _ in range(random.randrange(4)):
        first = random.choice([(), (), (0,), (3,)])
        steps.append(Step("operand", (len(operands), *first)))
        operands.append(
            ("float32", [random.choice([1, rows]), width + first[0] if first else random.choice([1, width])])
        )
    arities = ARITIES | dict.fromkeys([] if after_product else sorted(REDUCTIONS), 1)
    for op in random.choices(sorted(arities), k=random.choice([0, 2, 9, 40])):
        steps.append(Step(op, tuple(random.randrange(len(steps) // 2, len(steps)) for _ in range(arities[op]))))
    return assemble(tuple(steps), [shape[1] for _, shape in operands], width, after_product=after_product)


def _products(random, size):
    format = random.choice([name for name, spec in FORMATS.items() if not spec.floats])
    rows = size()
    inputs = size()
    widths = [size() for _ in range(random.randint(0, 3))]
    keep_input = not widths or random.random() < 0.5
    operands = []
    weights = []
    code = _program(random, operands, rows, inputs, after_product=False)
    for width in widths:
        code += _program(random, operands, rows, width, after_product=True)
        stack = [size(3) for _ in range(random.randrange(2))]
        weights += [*_weight(format, inputs, width, stack), ("int32", [], math.prod(stack) - 1)]
    results = [("float32", [rows, width]) for width in widths + [inputs] * keep_input]
    attributes = {"format": format, "inputs": np.int64(inputs), "keep_input": keep_input, "code": np.int32(code)}
    attributes["rotated"] = random.random() < 0.5
    return operands + weights, results, attributes


def _attention(random, size):
    batch = size(3)
    slots = size()
    kv_heads = size(3)
    features = size()
    q = "float32", [batch, size(33), kv_heads * size(3), features]
    kv = random.choice(DTYPES[:3]), [batch, slots, kv_heads, features]
    return [q, kv, kv, ("int32", [batch], slots)], [q], {"causal": random.random() < 0.5, "scale": np.float32(1)}


def _strided_attention(random, size):
    sizes = {letter: size(3) for letter in "bhg"} | {"q": size(129), "k": size(), "d": size(64), "e": size(64)}

    def letters(always, sometimes):
        chosen = [*always, *(letter for letter in sometimes if random.random() < 0.6)]
        return "".join(random.sample(chosen, len(chosen)) if random.random() < 0.5 else reversed(chosen))

    axes = [letters("dqbhg", ""), letters("dk", "bh"), letters("ek", "bh"), letters("", "kqhg"), letters("", "kqb")]
    axes.append(letters("eqbhg", ""))
    axes[1] = "-" + axes[1]
    sizes["-"] = size(3) + 1
    dtypes = ["float32", random.choice(DTYPES[:3]), random.choice(DTYPES[:3]), "float32", "bool", "float32"]
    *operands, out = [(dtype, [sizes[letter] for letter in own]) for dtype, own in zip(dtypes, axes, strict=True)]
    flags = {name: random.random() < 0.5 for name in ("biased", "masked", "capped", "bias_after_mask", "rounded")}
    attributes = {
        "axes": ",".join(axes),
        "k_shape": np.int64(operands[1][1]),
        "v_shape": np.int64(operands[2][1]),
    } | flags
    return [*operands, ("int32", [1], sizes["-"] - 1), *[("float32", [])] * 3], [out], attributes


def _cached_attention(random, size):
    batch = size(3)
    queries = size(33)
    past = size()
    kv_heads = size(3)
    features = size()
    heads = kv_heads * size(3)
    cache = ("float16", [batch, kv_heads, past + queries, features])
    qkv = [batch, queries, heads + 2 * kv_heads, features]
    turn = [2, batch, queries, features // random.choice([2, 5])]
    operands = [("float32", qkv), ("float32", turn), ("int32", [batch], past), cache, cache]
    return (
        operands,
        [("float32", [batch, queries, heads, features]), cache, cache],
        {"window": np.int64(size() * size(2) // 2)},
    )


def _rms_norm(random, size):
    x = "float32", [size() for _ in range(random.randint(1, 3))]
    return [x, ("float32", x[1][-1:])], [x], {"epsilon": np.float32(1)}


CALLS = {
    f"jaxaccel{call.__name__}": call
    for call in (_matmul, _products, _attention, _cached_attention, _strided_attention, _rms_norm)
}


def _mutate_code(random, attributes):
    code = attributes["code"].tolist()
    at = random.randrange(len(code))
    new = random.choice([code[at] + 1, code[at] ^ 1, random.randrange(-3, 45), 101, 2**31 - 1, -(2**31)])
    code[at : at + 1] = random.choice([[new], [new], [new], [new, new], [new] * (len(code) == 1)])
    attributes["code"] = np.int64(code).astype(np.int32)


def _mutate(random, operands, results, attributes):
    if isinstance(attributes.get("code"), np.ndarray) and random.random() < 0.4:
        return _mutate_code(random, attributes)
    buffers = operands if random.random() < 0.75 and operands else results
    way = random.random()
    at = random.randrange(len(buffers))
    dtype, shape, *value = buffers[at]
    if way < 0.5 and shape:
        axis = random.randrange(len(shape))
        old = shape[axis]
        new = random.choice([0, 1, max(old - 1, 0), old + 1, old // 2, old * 2, random.choice(HUGE)])
        buffers[at] = dtype, [*shape[:axis], new, *shape[axis + 1 :]], *value
    elif way < 0.6:
        buffers[at] = dtype, random.choice([[], shape[1:], shape[:-1], [1, *shape], [*shape, 1], shape[::-1]]), *value
    elif way < 0.68:
        buffers[at] = random.choice(DTYPES), shape, *value
    elif way < 0.73:
        buffers[at : at + 1] = [buffers[at]] * random.choice([0, 2] if len(buffers) > 1 else [2])
    elif way < 0.85 or not attributes:
        for at, (dtype, shape, *value) in enumerate(operands):
            if value:
                operands[at] = dtype, shape, random.choice([-1, value[0] + 1, 2**31 - 1, -(2**31)])
    else:
        name = random.choice(sorted(attributes))
        others = {str: ["", "x" * 999, "transposed", *FORMATS], bool: [True, False]}
        others[np.int64] = list(np.int64([-1, 0, *SMALL, *HUGE]))
        own = others.get(type(attributes[name]), list(np.float32(FLOATS[:6] + FLOATS[7:])))
        if name == "axes" and isinstance(letters := attributes[name], str):
            own = [*own[:2], *(letters.replace(*random.sample("bhqkde,", 2), random.choice([1, 9])) for _ in range(9))]
        attributes[name] = random.choice(own if random.random() < 0.7 else [1, 0.5, "int8", np.zeros(2, np.int32)])
        if random.random() < 0.1:
            del attributes[name]


def _guarded(random, dtype, shape, value=None):
    """An array that ends within 64 bytes of a page that cannot be read. XLA uses memory so aligned in place."""
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    end = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    data = memory[(end - size) // 64 * 64 :][:size]
    data[:] = np.frombuffer(random.randbytes(size), np.uint8) & (1 if dtype == "bool" else 255)
    array = data.view(jnp.dtype(dtype)).reshape(shape)
    if value is not None and dtype == "int32":
        array[...] = min(value, 2**31 - 1)
    return jax.device_put(array)


def _is_cheap(name, shapes):
    """Leaves out calls that are slow by right, and empty arrays so wide that XLA takes minutes to compile any call."""
    if any(math.prod(shape) > MAX_ELEMENTS or math.prod(filter(None, shape)) >= 2**60 for shape in shapes):
        return False
    if any(0 in shape and shape.index(0) > 1 and math.prod(shape[: shape.index(0)]) > 2**28 for shape in shapes):
        return False
    if "attention" not in name:
        return True
    if "strided" in name:
        return math.prod(shapes[-1]) * max(size for shape in shapes for size in [1, *shape]) < 2**28
    longest = max(size for shape in shapes[1:] for size in [1, *shape])
    caches = shapes[-2:] if "cached" in name else []
    return math.prod(shapes[0]) * longest < 2**28 and all(math.prod(filter(None, s)) <= MAX_ELEMENTS for s in caches)


def native_call(random, folder):
    library.select_isa(random.choice(library.supported_isas()))
    name = random.choice(sorted(CALLS))
    odd = random.random() < 0.4

    def size(most=SMALL[-1]):
        """Zero and huge sizes that all the buffers agree on get past the comparisons of shapes."""
        if odd and random.random() < 0.35:
            return random.choice([0, 0, random.choice(HUGE)])
        return random.choice([size for size in SMALL if size <= most])

    while True:
        operands, results, attributes = CALLS[name](random, size)
        changes = random.choice([0, 0, 0, 1] if odd else [0, 1, 1, 1, 2])
        for _ in range(changes):
            _mutate(random, operands, results, attributes)
        if _is_cheap(name, [shape for _, shape, *_ in operands + results]):
            break
    pairs = {3: 1, 4: 2} if name == "jaxaccel_cached_attention" and (not changes or random.random() < 0.9) else {}
    aliases = {i: j for i, j in pairs.items() if operands[i : i + 1] == results[j : j + 1] != []}
    shapes = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for dtype, shape in results]
    call = jax.ffi.ffi_call(library.TARGETS[name], shapes, input_output_aliases=aliases)
    try:
        jax.block_until_ready(call(*(_guarded(random, *operand) for operand in operands), **attributes))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if (odd or changes) and "INVALID_ARGUMENT" in str(error):
            raise Refused from error
        raise AssertionError(f"{name}: {operands} -> {results}, {attributes}") from error
