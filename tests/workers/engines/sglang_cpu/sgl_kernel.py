"""Takes the place of SGLang's compiled kernels, whose CPU build is not on PyPI.

SGLang imports some of them by name on every CPU, but without AMX it computes with plain torch.
So the names only have to exist. One that is called after all raises an error.
"""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"SGLang called its kernel {name}, which is not installed.")

    return missing
