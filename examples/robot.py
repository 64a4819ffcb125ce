"""A simulated arm learns to pick up a cube, in a control loop that you own. docs/guides/robots.md explains it.

mtsac train --config examples/robot.yaml --run-dir runs/robot &
python examples/robot.py runs/robot
"""

import argparse

from arm import Arm, CheapArm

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
    parser = argparse.ArgumentParser()
    parser.add_argument("run", help="the trainer's run folder")
    parser.add_argument("--cheap", action="store_true", help="late actions, noisy positions and a binary gripper")
    parser.add_argument("--cameras", action="store_true", help="two cameras in place of the cube's position")
    parser.add_argument("--demonstrations", type=int, help="default: 10, or 20 on the cheap arm")
    options = parser.parse_args()
    arm_class, usual_count = (CheapArm, 20) if options.cheap else (Arm, 10)
    count = usual_count if options.demonstrations is None else options.demonstrations
    main(options.run, arm_class(cameras=options.cameras), count)
