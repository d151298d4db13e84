"""Targets that go wrong in each way that the harness must notice. They are quick to import."""

import ctypes
import itertools


def crashes_on_some_seeds(random, folder):
    if random.random() < 0.5:
        ctypes.string_at(0)


def hangs(random, folder):
    sum(itertools.repeat(1))  # in C, where Python would handle no signal


def allocates(random, folder):
    bytes(2 << 30)


def trips(random, folder):
    {}["key"]


def lets_a_library_speak(random, folder):
    int("seven")
