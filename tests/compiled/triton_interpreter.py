"""Spares Triton's interpreter two chores that take most of its time and change no result."""

import dataclasses
import functools

import numpy as np


@functools.cache
def speed_up_interpreter():
    from triton.runtime import interpreter

    # It repeats all 32-bit arithmetic in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at every call of a helper. Once for each of the helpers'
    # modules is enough, until the launch ends and undoes the patches.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *args, **kwargs):
        patched_modules.clear()
        with np.errstate(all="ignore"):  # Masked lanes may overflow, as they do on a GPU.
            return launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = launch_afresh
