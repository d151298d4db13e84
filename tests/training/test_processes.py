import numpy as np
import pytest

from tests.oracles import error
from tests.processes import in_two_processes
from tests.training.setups import mesh_of
from tests.training.worker import train


@pytest.mark.slow
def test_two_processes_learn_what_two_devices_do(tmp_path):
    first, second, expected = in_two_processes("tests.training.worker", [], tmp_path, lambda: train(mesh_of(2)))
    assert first == second
    for name, values in expected.items():
        assert any(values) and error(np.array(first[name]), np.array(values)) < 1e-4, name
