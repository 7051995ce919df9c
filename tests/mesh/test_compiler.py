import runpy

from burnish.mesh import compiler


def test_a_flag_that_the_user_gave_xla_is_not_overridden(monkeypatch):
    def options(flags):
        monkeypatch.setenv("XLA_FLAGS", flags)
        return runpy.run_path(compiler.__file__)["OPTIONS"]

    assert options("").keys() - options("--xla_gpu_deterministic_ops=false").keys() == {"xla_gpu_deterministic_ops"}
