"""Changes to Triton's interpreter that leave its results alone."""

from dataclasses import replace
from importlib.metadata import version


def mend_interpreter() -> None:
    """TRITON_INTERPRET must be set by now, since this imports Triton."""
    from triton.runtime import interpreter

    # Each integer operation would compute an overflow check, which only its debug mode looks at.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_language_once_a_launch(interpreter)
    if version("triton").startswith("3.6."):
        _allow_new_numpy(interpreter)


def _patch_language_once_a_launch(interpreter) -> None:
    """It would do so at each call of a device function, which takes half of its time."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once(function):
        if id(function.__globals__) not in scopes:
            scopes[id(function.__globals__)] = patch(function)
        return scopes[id(function.__globals__)]

    def afresh(executor, *arguments, **constants):
        scopes.clear()
        return launch(executor, *arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, afresh


def _allow_new_numpy(interpreter) -> None:
    """3.6 takes a loop's bound as `int()` of a one-element array, which NumPy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope) -> None:
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = with_index
