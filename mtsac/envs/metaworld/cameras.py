"""Draws a Meta-World task from a model of its own, so that no look can touch the physics."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import mujoco
import numpy as np

from mtsac.envs.metaworld.names import OWN_CAMERAS
from mtsac.envs.opengl import drawing

# The last is stock without shadows and reflections, which are most of its cost.
Look = Literal["plain", "stock", "film"]

_MOST_FACES = 3000  # of a mesh of the robot in the plain look: the gripper stays, and the arm goes
_MOST_GEOMS = 1000


class Stage:
    """Holds nothing of an episode, so one serves all instances of a task."""

    def __init__(self, path: str, look: Look, width: int, height: int) -> None:
        self._look, self._viewport, spec = look, mujoco.MjrRect(0, 0, width, height), mujoco.MjSpec.from_file(path)
        for name, view in OWN_CAMERAS.items():
            _add_camera(spec, name, *view)
        spec.visual.global_.offwidth, spec.visual.global_.offheight = width, height
        self._model = model = _plain(spec, path) if look == "plain" else spec.compile()
        if look != "stock":
            model.light_castshadow[:] = model.mat_reflectance[:] = model.vis.quality.shadowsize = 0
        self._data, self._scene = mujoco.MjData(model), mujoco.MjvScene(model, _MOST_GEOMS)
        self._options, self._camera = mujoco.MjvOption(), mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        with drawing():
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def frames(self, env: Any, marks: Sequence[tuple[str, Any]], cameras: Sequence[str]) -> np.ndarray:
        """[cameras, height, width, 3]. `marks` are the sites that show the goal, with where they belong."""
        model, data, viewport = self._model, self._data, self._viewport
        model.body_pos[:], model.site_pos[:] = env.model.body_pos, env.model.site_pos  # which a reset moves
        data.qpos[:], data.mocap_pos[:], data.mocap_quat[:] = env.data.qpos, env.data.mocap_pos, env.data.mocap_quat
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_camlight(model, data)
        for site, place in marks if self._look == "plain" else ():  # some stock tasks leave theirs where it is not
            data.site(site).xpos = place[:3]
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
        return frames[:, ::-1]


stage = functools.cache(Stage)


def _add_camera(spec: Any, name: str, place: Sequence[float], aim: Sequence[float], degrees: float) -> None:
    back = np.subtract(place, aim)
    right = np.cross((0, 0, 1), back)
    spec.worldbody.add_camera(name=name, pos=place, xyaxes=[*right, *np.cross(back, right)], fovy=degrees)


def _plain(spec: Any, path: str) -> Any:
    stock = mujoco.MjModel.from_xml_path(path)
    for geom in spec.body("base").find_all(mujoco.mjtObj.mjOBJ_GEOM):
        if geom.meshname and stock.mesh_facenum[stock.mesh(geom.meshname).id] > _MOST_FACES:
            geom.delete()
    used = {geom.meshname for geom in spec.geoms}
    for material in spec.materials:
        if names := list(filter(None, material.textures)):
            texture = stock.texture(names[0]).id
            start, channels = stock.tex_adr[texture], stock.tex_nchannel[texture]
            pixels = stock.tex_data[start : start + stock.tex_width[texture] * stock.tex_height[texture] * channels]
            material.rgba[:3] *= pixels.reshape(-1, channels)[::97, :3].mean(0) / 255
            material.textures = [""] * len(material.textures)
    for asset in [*spec.textures, *(mesh for mesh in spec.meshes if mesh.name and mesh.name not in used)]:
        asset.delete()
    spec.visual.quality.offsamples, spec.visual.quality.numslices, spec.visual.quality.numstacks = 0, 10, 6
    spec.visual.quality.numquads = 1
    return spec.compile()
