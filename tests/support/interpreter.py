"""Lets the interpreter of Triton 3.6 run under NumPy 2.4 and later."""

from importlib.metadata import version


def mend_interpreter() -> None:
    """It takes a loop's bound as `int()` of a one-element array, which NumPy now refuses. 3.7 mends that.

    TRITON_INTERPRET must be set by now, since this imports Triton.
    """
    if not version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope) -> None:
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = with_index
