"""Damage that keeps a file well formed, so that it gets past the parser, and damage that does not."""

import copy
import math

SIZES = [0, 1, 2, 3, -1, -64, 255, 4097, 10**6, 2**24 - 1, 2**24, 2**31 - 1, 2**31, 2**32, 10**12, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 2.0, 1e-45, 1e38, 1e308, math.inf, -math.inf, math.nan]
OTHERS = [None, True, False, "", "x", "7", "a b c", "a/b", "\0", "\xe9" * 300, [], [[]], [0], [-1, 2**40], ["x"], {}]
OTHERS += [{"x": 1}, 10**400]


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _pick(random, node):
    """A place, found from the top down so that a long list is no likelier than one setting."""
    key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
    deeper = isinstance(node[key], dict | list) and node[key] and random.random() < 0.85
    return _pick(random, node[key]) if deeper else (node, key)


def _other(random, value, tree):
    if random.random() < 0.5:
        if isinstance(value, bool):
            return random.choice([not value, 2**31])  # A flag may be used as a count.
        if isinstance(value, int):
            return random.choice([*SIZES, value + 1, value - 1, value * 2, value // 2, -value, value % 2**53 * 1.0])
        if isinstance(value, float):
            return random.choice(FLOATS)
        if isinstance(value, list) and value:
            return random.choice([value[::-1], value[:1], value[1:], value * 2, value[0]])
    node, key = random.choice(list(_places(tree)))
    return random.choice(
        [random.choice(SIZES), random.choice(FLOATS), *random.choices(OTHERS, k=2), node[key], [value]]
    )


def mutate(random, tree, more=None):
    """A copy of some JSON in which a few values are changed, dropped or repeated. `more` are keys that it may gain."""
    tree = copy.deepcopy(tree)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        if not tree:
            break
        node, key = _pick(random, tree)
        way = random.random()
        if more and way < 0.25:
            key, value = random.choice(list(more.items()))
            tree[key] = mutate(random, [value] * 4)[0] if random.random() < 0.7 else copy.deepcopy(value)
        elif way > 0.85:
            del node[key]
        elif way > 0.75 and isinstance(node, list):
            node.insert(key, copy.deepcopy(node[key]))
        else:
            node[key] = copy.deepcopy(_other(random, node[key], tree))
    return tree


def spoil(random, file, header=None):
    """Cuts a file short, or overwrites a few of its first `header` bytes."""
    data = bytearray(file.read_bytes())
    if random.random() < 0.3:
        del data[random.randrange(len(data)) :]
    else:
        for _ in range(random.randint(1, 3)):
            data[random.randrange(min(header or len(data), len(data)))] = random.choice(b'\0\1\x08\x09\x7f\xff09-"[')
    file.write_bytes(data)
