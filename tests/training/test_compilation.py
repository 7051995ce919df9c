import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax
from burnish.training.compilation import keep_compiled_programs

jax.jit(jax.numpy.cos)(1.0)
keep_compiled_programs()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(jax.numpy.sin)(1.0)
"""


def hits(**variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True)
    return done.stdout.count("cache_hits")


def test_a_second_process_finds_its_programs_compiled(tmp_path):
    assert [hits(XDG_CACHE_HOME=tmp_path) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("variable", ["JAX_ENABLE_COMPILATION_CACHE", "JAX_COMPILATION_CACHE_DIR"])
def test_the_users_own_choice_of_cache_stands(tmp_path, variable):
    hits(XDG_CACHE_HOME=tmp_path, **{variable: tmp_path / "own" if variable.endswith("DIR") else "false"})
    assert not (tmp_path / "burnish").exists()
