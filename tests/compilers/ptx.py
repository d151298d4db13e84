"""Runs the PTX of an sm_80 kernel on NumPy arrays, one block of 128 threads at a time, as the PTX manual defines it.

Pallas's interpreter knows nothing of layouts, swizzles or tensor-core fragments, and this does. Threads run in
lockstep, so it finds no races, but an asynchronous copy spoils its target until it is waited for.
"""

import re

import jax.numpy as jnp
import numpy as np

THREAD = np.arange(128)
WARP, LANE = divmod(THREAD, 32)
ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "min": np.minimum, "max": np.maximum, "ex2": np.exp2},
    "rsqrt": lambda x: x**-0.5,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: np.float64(a) * b + c,
    "bfe": lambda x, first, count: x >> first & (1 << count) - 1,
}
COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
FLOATS = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": np.dtype(jnp.bfloat16)}


def bits_of(x, kind):
    return np.asarray(x).astype(FLOATS[kind]).view(f"u{FLOATS[kind].itemsize}") if kind in FLOATS else x


def run(ptx, parameters, blocks, shared_bytes):
    """`parameters` are arrays, which the kernel changes in place."""
    body = re.sub(r"//.*|^\s*\.(loc|reg|shared|pragma).*$", "", ptx[ptx.index("\n{") + 2 :].split("\n}")[0], flags=re.M)
    code = [" ".join(line.split()) for line in re.sub(r"(?m)^(\$\w+):", r"\1:;", body).split(";") if line.strip()]
    with np.errstate(all="ignore"):
        for number in range(blocks):
            Block([x.reshape(-1).view(np.uint8) for x in parameters], number, shared_bytes).run(code)


class Block:
    def __init__(self, buffers, number, shared_bytes):
        self.buffers, self.shared, self.copies = buffers, np.full(shared_bytes, 0xFF, np.uint8), [[]]
        self.registers = {"%tid.x": np.uint64(THREAD), "%ctaid.x": np.full(128, number, np.uint64)}

    def run(self, code):
        labels = {line[:-1]: i for i, line in enumerate(code) if line.endswith(":")}
        place = 0
        waiting = np.zeros(128, int)  # Threads that branch ahead wait there for the others.
        while code[place] != "ret":
            negated, guard, operation, rest = re.fullmatch(r"(?:@(!?)(%\w+) )?(\S+) ?(.*)", code[place]).groups()
            self.active = (waiting <= place) & (self.get(guard, "pred") != bool(negated) if guard else True)
            name, *self.parts = operation.split(".")
            found = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
            operands = [re.findall(r"[%\w]+", x) if x[0] == "{" else x for x in found]
            place += 1
            if name == "bra" and self.active.all():
                place = labels[rest]
            elif name == "bra" and self.active.any():
                assert labels[rest] >= place, "a divergent loop"
                waiting[self.active] = labels[rest]
            elif self.active.any() and name[0] != "$" and name not in ("bar", "bra"):
                self.arithmetic(name, *operands) if name in ARITHMETIC else getattr(self, name)(*operands)

    def get(self, operand, kind="b64"):
        if operand.startswith(("%", "__dynamic_shmem")):
            x = self.registers.get(operand, np.zeros(128, np.uint64))
        else:
            x = np.full(128, int(re.sub("^0f", "0x", operand).removesuffix("U"), 0) % 2**64, np.uint64)
        if kind in FLOATS:
            return x.astype(f"u{FLOATS[kind].itemsize}").view(FLOATS[kind]).astype(np.float32)
        if kind == "pred":
            return x & 1 == 1
        x = x.astype(f"uint{kind[1:]}")
        return np.int64(x.view(f"int{kind[1:]}")) if kind[0] == "s" else np.uint64(x)

    def put(self, register, x):
        self.registers[register] = np.where(self.active, np.asarray(x).astype(np.uint64), self.get(register))

    def memory(self, operand, size, shared):
        """A buffer, and the indices of each active thread's bytes. An address holds its buffer from bit 40 up."""
        base, offset = re.fullmatch(r"\[([%\w]+)(?:\+(-?\d+))?\]", operand).groups()
        number, start = divmod(self.get(base, "s32" if shared else "s64")[self.active] + int(offset or 0), 1 << 40)
        assert not (start % size).any() and (number == (0 if shared else number[0])).all()
        return self.shared if shared else self.buffers[number[0] - 1], start[:, None] + np.arange(size)

    def arithmetic(self, name, target, *sources):
        kind = self.parts[-1]
        if kind == "bf16x2":
            halves = [np.uint32(self.get(source, "b32")).view(jnp.bfloat16).astype(np.float32) for source in sources]
            return self.put(target, ARITHMETIC[name](*halves).astype(jnp.bfloat16).view(np.uint32))
        values = [self.get(source, kind) for source in sources]
        if name in ("shl", "shr"):
            values[1] = self.get(sources[1], "u32").astype(values[0].dtype)
        if name == "mad" and "wide" in self.parts:
            values[2] = self.get(sources[2], f"{kind[0]}{2 * int(kind[1:])}")
        result = ARITHMETIC[name](*values)
        if "rm" in self.parts:
            nearest = np.float32(result)
            result = np.where(nearest > result, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        self.put(target, result >> int(kind[1:]) if "hi" in self.parts else bits_of(result, kind))

    def lop3(self, target, *sources):
        a, b, c = (self.get(source, "b32") for source in sources[:3])
        rows = [row for row in range(8) if int(sources[3], 0) >> row & 1]
        self.put(target, sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows))

    def prmt(self, target, low, high, selector):
        both = self.get(low, "b32") | self.get(high, "b32") << 32
        choices = self.get(selector, "b32")
        assert not (choices & 0x8888).any()
        self.put(target, sum((both >> 8 * (choices >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4)))

    def prefetch(self, address):
        buffer, indices = self.memory(address, 1, shared=False)
        assert indices.max() < buffer.size

    def setp(self, target, a, b):
        self.put(target, COMPARISONS[self.parts[0]](self.get(a, self.parts[-1]), self.get(b, self.parts[-1])))

    def selp(self, target, a, b, condition):
        self.put(target, np.where(self.get(condition, "pred"), self.get(a), self.get(b)))

    def cvt(self, target, *sources):
        *_, new, old = self.parts
        values = [self.get(source, old) for source in sources]
        if new.endswith("x2"):
            self.put(target, np.uint64(bits_of(values[0], new[:-2])) << 16 | bits_of(values[1], new[:-2]))
        else:
            self.put(target, bits_of(np.nan_to_num(values[0].clip(0, 1)) if "sat" in self.parts else values[0], new))

    def mov(self, target, source):
        if isinstance(source, list):
            width = int(self.parts[-1][1:]) // len(source)
            self.put(target, sum(self.get(part, f"b{width}") << width * i for i, part in enumerate(source)))
        elif isinstance(target, list):
            whole = self.get(source)
            width = int(self.parts[-1][1:]) // len(target)
            for i, part in enumerate(target):
                if part != "_":
                    self.put(part, whole >> width * i & (1 << width) - 1)
        else:
            self.put(target, self.get(source))

    cvta = mov

    def shfl(self, target, source, distance, *_):
        assert "bfly" in self.parts
        self.put(target, self.get(source)[THREAD ^ int(distance)])

    def ld(self, targets, address):
        if self.parts[0].startswith("param"):
            return self.put(targets, np.full(128, int(re.search(r"_(\d+)\]", address)[1]) + 1 << 40))
        targets = np.atleast_1d(targets)
        values = np.zeros((128, len(targets)), f"uint{self.parts[-1][1:]}")
        buffer, indices = self.memory(address, values[0].nbytes, "shared" in self.parts)
        values[self.active] = buffer[indices].view(values.dtype)
        for target, column in zip(targets, values.T, strict=True):
            self.put(target, column)

    def st(self, address, sources):
        values = np.stack([self.get(x) for x in np.atleast_1d(sources)], 1).astype(f"uint{self.parts[-1][1:]}")
        buffer, indices = self.memory(address, values[0].nbytes, "shared" in self.parts)
        buffer[indices] = values[self.active].view(np.uint8)

    def cp(self, *operands):
        if self.parts[1] == "commit_group":
            self.copies.append([])
        elif self.parts[1] == "wait_group":
            while len(self.copies) - 1 > int(operands[0]):
                for indices, values in self.copies.pop(0):
                    self.shared[indices] = values
        else:
            target = self.memory(operands[0], int(operands[2]), shared=True)[1]
            buffer, source = self.memory(operands[1], int(operands[2]), shared=False)
            self.shared[target] = 0xFF
            self.copies[-1].append((target, buffer[source]))

    def ldmatrix(self, targets, address):
        assert "trans" not in self.parts
        rows = self.shared[self.memory(address, 16, shared=True)[1]].view(np.uint32)
        for i, target in enumerate(targets):
            self.put(target, rows[WARP * 32 + i * 8 + LANE // 4, LANE % 4])

    def mma(self, targets, a, b, c):
        kind = self.parts[-2]
        assert self.parts[2:] == ["m16n8k16", "row", "col", "f32", kind, kind, "f32"]
        left = np.zeros((4, 16, 16))
        right = np.zeros((4, 16, 8))
        row = LANE // 4
        pair = LANE % 4 * 2
        for half in (0, 1):
            values = [np.uint16(self.get(register) >> 16 * half & 0xFFFF).view(FLOATS[kind]) for register in (*a, *b)]
            for i in range(4):
                left[WARP, row + i % 2 * 8, pair + half + i // 2 * 8] = values[i]
            for i in range(2):
                right[WARP, pair + half + i * 8, row] = values[4 + i]
        sums = [(left @ right)[WARP, row + i // 2 * 8, pair + i % 2] + self.get(x, "f32") for i, x in enumerate(c)]
        for target, total in zip(targets, sums, strict=True):
            self.put(target, bits_of(total, "f32"))
