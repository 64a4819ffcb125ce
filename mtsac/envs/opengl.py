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
    """Other renderers trust that their context stays current, so theirs is put back."""
    context, egl = _context()
    theirs = egl and (egl.eglGetCurrentDisplay(), egl.eglGetCurrentContext())
    context.make_current()
    try:
        yield
    finally:
        if theirs and theirs[1] and theirs[1].address != context._context.address:
            egl.eglMakeCurrent(theirs[0], egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, theirs[1])


@functools.cache
def _context() -> tuple[Any, Any]:
    os.environ.setdefault("LP_NUM_THREADS", "0")  # on frames this small, Mesa's threads only wait for each other
    try:
        if os.environ.get("MUJOCO_GL", "egl" if sys.platform == "linux" else "") != "egl":
            return mujoco.GLContext(1, 1), None
        from mujoco import egl

        current = egl.EGL.eglGetCurrentDisplay(), egl.EGL.eglGetCurrentContext()
        context = egl.GLContext(1, 1)
        atexit.register(context.free)
        if current[1]:  # making one releases it
            egl.EGL.eglMakeCurrent(current[0], egl.EGL.EGL_NO_SURFACE, egl.EGL.EGL_NO_SURFACE, current[1])
        return context, egl.EGL
    except Exception as error:
        raise InputError(
            f"cannot render: no headless OpenGL works here ({first_line(error)}). {OPENGL_ADVICE}"
        ) from None
