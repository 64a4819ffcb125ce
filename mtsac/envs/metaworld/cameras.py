"""Renders Meta-World's cameras.

Rendering uses a separate copy of the task's MuJoCo model, into which each frame's poses are copied. That copy can be
simplified for speed without any effect on the physics.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import mujoco
import numpy as np

from mtsac.envs.metaworld.lean.sawyer import remove_textures_and_unused_meshes
from mtsac.envs.metaworld.names import OWN_CAMERAS
from mtsac.envs.opengl import drawing

# "stock" is Meta-World's own look. "film" is for videos: it leaves out shadows and reflections, which take most of the
# time. "plain" also leaves out the textures and the robot's arm.
Look = Literal["plain", "stock", "film"]

_MOST_FACES = 3000  # the plain look drops the robot's meshes that have more. The gripper stays, and the arm goes.
_MOST_GEOMS = 1000  # in a scene


class Stage:
    """Renders one task in one look and size. It keeps no state of an episode, so all instances of a task share it."""

    def __init__(self, path: str, look: Look, width: int, height: int) -> None:
        spec = mujoco.MjSpec.from_file(path)
        for name, view in OWN_CAMERAS.items():
            _add_camera(spec, name, *view)
        spec.visual.global_.offwidth = width
        spec.visual.global_.offheight = height
        model = _compile_plain(spec, path) if look == "plain" else spec.compile()
        if look != "stock":
            model.light_castshadow[:] = 0
            model.mat_reflectance[:] = 0
            model.vis.quality.shadowsize = 0

        self._look = look
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._model = model
        self._data = mujoco.MjData(model)
        self._scene = mujoco.MjvScene(model, _MOST_GEOMS)
        self._options = mujoco.MjvOption()
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        with drawing():
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def frames(self, env: Any, marks: Sequence[tuple[str, Any]], cameras: Sequence[str]) -> np.ndarray:
        """Render `env` from each camera, as an array of shape [cameras, height, width, 3].

        `marks` holds the name and the position of each site that marks the goal.
        """
        model, data, viewport = self._model, self._data, self._viewport
        model.body_pos[:] = env.model.body_pos  # a reset places objects by changing the model
        model.site_pos[:] = env.model.site_pos
        data.qpos[:] = env.data.qpos
        data.mocap_pos[:] = env.data.mocap_pos
        data.mocap_quat[:] = env.data.mocap_quat
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_camlight(model, data)
        if self._look == "plain":  # some stock tasks leave their goal mark away from the real goal
            for site, position in marks:
                data.site(site).xpos = position[:3]
        frames = np.empty((len(cameras), viewport.height, viewport.width, 3), np.uint8)
        with drawing():
            mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
            for name, frame in zip(cameras, frames, strict=True):
                self._camera.fixedcamid = model.camera(name).id
                mujoco.mjv_updateScene(
                    model, data, self._options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
                )
                mujoco.mjr_render(viewport, self._scene, self._context)
                mujoco.mjr_readPixels(frame, None, viewport, self._context)
        return frames[:, ::-1]  # OpenGL gives the bottom row first


stage = functools.cache(Stage)  # returns the shared Stage for these arguments


def _add_camera(spec: Any, name: str, position: Sequence[float], target: Sequence[float], degrees: float) -> None:
    back = np.subtract(position, target)
    right = np.cross((0, 0, 1), back)
    up = np.cross(back, right)
    spec.worldbody.add_camera(name=name, pos=position, xyaxes=[*right, *up], fovy=degrees)


def _compile_plain(spec: Any, path: str) -> Any:
    """Compile the model without the robot's arm, with coarse shapes, and with each texture's mean colour."""
    stock = mujoco.MjModel.from_xml_path(path)
    for geom in spec.body("base").find_all(mujoco.mjtObj.mjOBJ_GEOM):
        if geom.meshname and stock.mesh_facenum[stock.mesh(geom.meshname).id] > _MOST_FACES:
            geom.delete()
    for material in spec.materials:
        if textures := [name for name in material.textures if name]:
            material.rgba[:3] *= _mean_colour(stock, textures[0])
    remove_textures_and_unused_meshes(spec)
    quality = spec.visual.quality
    quality.offsamples = 0  # no anti-aliasing
    quality.numslices = 10
    quality.numstacks = 6
    quality.numquads = 1
    return spec.compile()


def _mean_colour(model: Any, texture_name: str) -> Any:
    """Estimate a texture's mean red, green and blue, from 0 to 1, on a sample of its pixels."""
    texture = model.texture(texture_name).id
    start = model.tex_adr[texture]
    channels = model.tex_nchannel[texture]
    pixels = model.tex_data[start : start + model.tex_width[texture] * model.tex_height[texture] * channels]
    return pixels.reshape(-1, channels)[::97, :3].mean(0) / 255
