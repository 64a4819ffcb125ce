"""The learners, which turn experience into network weights. They open no socket and no run folder.

`sac.py` is the best place to start. The off-policy files build on each other in this order:

    network_set  the networks that an algorithm trains, each with its optimiser and gradient rule
    nets         how a loss calls the networks
    round        how an algorithm steps the networks along its losses
    agent        the base class of an algorithm, such as `sac`, `td3` and `imitation`
    assembly     makes the algorithm and the other plug-ins that a config names
    update       samples batches and runs one round, as a pure function that can be compiled
    dry_run      checks the plug-ins on dummy inputs
    off_policy   the learner, which feeds the replay buffer and runs the update
"""
