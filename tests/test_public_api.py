"""If a change is meant, `python -m tests.public_api` writes the pin and the reference again."""

import inspect

import jaxaccel as ja
from tests import public_api


def test_every_exported_name_has_a_topic():
    exported = [name for name, x in vars(ja).items() if not name.startswith("_") and not inspect.ismodule(x)]
    assert sorted(" ".join(public_api.TOPICS.values()).split()) == sorted(ja.__all__) == sorted([*exported, "stages"])


def test_names_signatures_and_flags_are_as_pinned():
    assert public_api.pin() == public_api.PIN.read_text()


def test_the_reference_is_in_step_with_the_code():
    assert public_api.reference() == public_api.REFERENCE.read_text()
