"""A simulated arm learns to pick up a cube, in a control loop that you own. docs/guides/robots.md explains it.

mtsac train --config examples/robot.yaml --run-dir runs/robot &
python examples/robot.py runs/robot
"""

import sys

from arm import Arm

from collectors.client import CollectorClient


def main(run, arm, demonstrations=10, helps=lambda episode: False):
    """Play episodes until the run is over. At each step, `helps(episode)` says whether the script takes over."""
    with CollectorClient(run) as client:
        for episode in client.episodes(demonstrations):
            observation = arm.reset()
            for _ in range(episode.max_steps):
                action = episode.act(observation)
                is_demonstration = episode.version is None
                if is_demonstration or helps(episode):
                    action = episode.correct(arm.scripted_action())
                observation, lifted, ended = arm.step(action)
                if ended:
                    break
            episode.end(observation, terminated=ended, success=lifted)


if __name__ == "__main__":
    main(sys.argv[1], Arm(cameras="--cameras" in sys.argv))
