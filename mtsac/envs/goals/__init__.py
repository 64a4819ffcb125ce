"""Works out what a goal-conditioned task would have given for another goal, which hindsight replay needs.

Read in this order:

- `mtsac.records.goal_rule`: what is known about how a task's steps depend on the goal.
- `episode_log`: records an episode's steps, before the task's wrappers change them.
- `relabeler`: plays a recorded step back through the wrappers, with another goal in it.
- `trials`: builds the first rule before the run, by playing the same actions towards two goals.
- `aiming`: forces a goal on a task, for those trials.
- `mtsac.replay.hindsight`: chooses the goals, and makes the rows for replay.
"""
