"""Writes video clips of a policy, with no display."""

import logging
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from collectors.chosen_tasks import ChosenTasks
from mtsac.errors import OPENGL_ADVICE, InputError, RunError, require_extra
from mtsac.records.scores import Outcome, Plan
from mtsac.settings.schema import Config
from mtsac.store.clips import FRAMES_PER_SECOND, encode_clip, latest_frame
from mtsac.store.outputs import write_outputs

if TYPE_CHECKING:
    from PIL.Image import Image

    from mtsac.acting.policy import Policy

log = logging.getLogger(__name__)

_MOST_FRAMES = 400
_BLANK_SIZE = 480, 480  # of the clip of a task that renders nothing
_GL_PROBE = "import mujoco; c = mujoco.GLContext(8, 8); c.make_current(); c.free()"


def prepare(config: Config, folder: Path) -> None:
    """Find a way to render. Call this before MuJoCo loads, since it chooses its backend then."""
    require_extra("--video", "imageio_ffmpeg", "video")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}.") from None
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if sys.platform != "linux":
        return
    for backend in [os.environ["MUJOCO_GL"]] if "MUJOCO_GL" in os.environ else ["egl", "osmesa"]:
        probe = subprocess.run(
            [sys.executable, "-c", _GL_PROBE],
            env={**os.environ, "MUJOCO_GL": backend},
            capture_output=True,
            check=False,
        )
        if probe.returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    from mtsac.envs.task_set import TaskSet

    if any(suite.needs_opengl for suite in TaskSet(config).suites):
        raise RunError(f"cannot render: no headless OpenGL works here. {OPENGL_ADVICE}")


def record(
    chosen: ChosenTasks, policy: "Policy", plan: Plan, folder: Path, camera: str | None, size: tuple[int, int] | None
) -> None:
    """Write a clip of one episode for each chosen task."""
    from mtsac.envs.env import Camera
    from mtsac.envs.pool import EnvPool

    stems: set[str] = set()
    for task, acted_as in chosen.played.items():
        name = chosen.name(task)
        log.info(f"rendering {name}")
        try:
            with closing(EnvPool(chosen.config, Camera(camera, size))) as pool:
                frames, outcome = _film(pool.take(task), policy, acted_as, plan, task)
        except InputError:
            raise
        except Exception as error:
            raise RunError(f"cannot render task '{name}': {type(error).__name__}: {error}") from None
        stem = re.sub(r"[^\w.-]", "_", name).lstrip(".")[:100]
        stem = f"{stem}-{task}" if stem in stems or not stem else stem
        stems.add(stem)
        verdict = {True: "success", False: "failure", None: f"return {outcome.total_reward:.1f}"}[outcome.success]
        label = f"{name}\nversion {policy.version}: {verdict}"
        clip = encode_clip((_composed(frame, size), label) for frame in frames)
        write_outputs(folder, {f"{stem}.mp4": clip}, "clips")


class Frame(NamedTuple):
    """One frame of a clip."""

    scene: np.ndarray  # it has no axes where the task renders nothing
    seen: list[np.ndarray]  # the images of the latest decision, as the policy had them


def _film(env: Any, policy: "Policy", acted_as: str, plan: Plan, task: int) -> tuple[list[Frame], Outcome]:
    """Play the plan's first episode, and render it."""
    from mtsac.acting.actor import ScriptedActor
    from mtsac.acting.rollout import Rollout, play

    frames, seen = list[Frame](), list[np.ndarray]()
    steps_per_frame, repeat = env.steps_per_frame, policy.spec.acting.action_repeat

    def watch(rollout: Rollout) -> None:
        nonlocal frames, seen, steps_per_frame
        steps = int(rollout.actor.steps[0])
        if steps and (steps - 1) % steps_per_frame == 0:
            frames.append(Frame(env.render(), seen))
        if len(frames) > _MOST_FRAMES:  # a long episode plays faster
            frames, steps_per_frame = frames[::2], 2 * steps_per_frame
        if steps % repeat == 0 and rollout.running[0]:
            seen = list(policy.images(acted_as, rollout.envs.observations[0]).values())

    actor = ScriptedActor.of_one(policy.episode(acted_as))  # so that `watch` sees every step
    (outcome,) = play(env, actor, plan.start(0), plan.max_steps, plan.stop_at_success, watch).outcomes(task, [0])
    return frames + [Frame(env.render(), seen)] * (FRAMES_PER_SECOND // 2), outcome


def _composed(frame: Frame, size: tuple[int, int] | None) -> "Image":
    """Draw the scene, and to its right the policy's own images, with each of their pixels as a square."""
    from PIL import Image, ImageOps

    scene = Image.fromarray(np.ascontiguousarray(frame.scene)) if frame.scene.ndim or not frame.seen else None
    width, height = size or (scene.size if scene else _BLANK_SIZE)
    width = width if scene else 0
    side = height // len(frame.seen) if frame.seen else 0  # of each of the policy's images
    whole = Image.new("RGB", (width + side + (width + side) % 2, height + height % 2))
    if scene:
        whole.paste(scene.convert("RGB").resize((width, height)))
    for place, pixels in enumerate(frame.seen):
        latest = latest_frame(pixels)
        whole.paste(ImageOps.contain(latest, (side, side), Image.Resampling.NEAREST), (width, place * side))
    return whole
