"""One headless OpenGL context for the process, which is current only while it draws."""

import atexit
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco

from mtsac.errors import OPENGL_ADVICE, InputError, first_line


@contextmanager
def drawing() -> Iterator[None]:
    """Make our context current. Then restore the context before it, since other renderers expect theirs to stay."""
    context, egl = _context()
    display = egl and egl.eglGetCurrentDisplay()
    previous = egl and egl.eglGetCurrentContext()
    context.make_current()
    try:
        yield
    finally:
        if previous and previous.address != context._context.address:
            egl.eglMakeCurrent(display, egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, previous)


@functools.cache
def _context() -> tuple[Any, Any]:
    """Create the context. Return it with the EGL module, or with None under another backend."""
    os.environ.setdefault("LP_NUM_THREADS", "0")  # on frames this small, Mesa's threads only wait for each other
    try:
        if os.environ.get("MUJOCO_GL", "egl" if sys.platform == "linux" else "") != "egl":
            return mujoco.GLContext(1, 1), None
        from mujoco import egl

        display = egl.EGL.eglGetCurrentDisplay()
        previous = egl.EGL.eglGetCurrentContext()
        context = egl.GLContext(1, 1)
        atexit.register(context.free)
        if previous:  # creating a context has released the previous context
            egl.EGL.eglMakeCurrent(display, egl.EGL.EGL_NO_SURFACE, egl.EGL.EGL_NO_SURFACE, previous)
        return context, egl.EGL
    except Exception as error:
        raise InputError(
            f"cannot render: no headless OpenGL works here ({first_line(error)}). {OPENGL_ADVICE}"
        ) from None
