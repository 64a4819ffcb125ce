"""Meta-World's task lists and constants, written out so that checking a config does not import the simulator."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(f"{name}-v3" for name in text.split())


MT10 = _names("""
    reach push pick-place door-open drawer-open drawer-close button-press-topdown peg-insert-side
    window-open window-close
""")
MT25 = MT10 + _names("""
    coffee-pull pick-out-of-hole disassemble pick-place-wall basketball stick-pull button-press-wall faucet-open
    door-lock lever-pull sweep-into faucet-close coffee-button button-press-topdown-wall dial-turn
""")
MT50 = _names("""
    assembly basketball bin-picking box-close button-press-topdown button-press-topdown-wall button-press
    button-press-wall coffee-button coffee-pull coffee-push dial-turn disassemble door-close door-lock door-open
    door-unlock hand-insert drawer-close drawer-open faucet-open faucet-close hammer handle-press-side handle-press
    handle-pull-side handle-pull lever-pull pick-place-wall pick-out-of-hole pick-place plate-slide plate-slide-side
    plate-slide-back plate-slide-back-side peg-insert-side peg-unplug-side soccer stick-push stick-pull push
    push-wall push-back reach reach-wall shelf-place sweep-into sweep window-open window-close
""")
BENCHMARKS = {"MT10": MT10, "MT25": MT25, "MT50": MT50}

GOALS = 50  # that the benchmark draws for each task
HORIZON = 500  # steps in an episode

STOCK_CAMERAS = "topview", "corner", "corner2", "corner3", "corner4", "behindGripper", "gripperPOV"
# Two cameras that we add, whose images the workspace fills. Each has a position, a point that it looks at, and a field
# of view in degrees.
OWN_CAMERAS = {
    "front": ((0.25, 0.19, 0.655), (0.0, 0.73, 0.12), 45.0),
    "side": ((-0.85, 0.85, 0.5), (0.0, 0.72, 0.14), 42.0),
}
CAMERAS = *OWN_CAMERAS, *STOCK_CAMERAS
STATE_SIZE = 39
HAND_SIZE = 4  # the state begins with the hand's position and the gripper's opening
