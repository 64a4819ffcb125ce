# The variants of the ablation in docs/results/learning.md: the Meta-World recipe, less some ways of getting a task unstuck.
All three: {}
No guides: {train.guided_share: 0}
No pushes: {train.pushed_share: 0}
No guides or pushes: {train.guided_share: 0, train.pushed_share: 0}
No weight on successes: {sac.success_weight: 1}
