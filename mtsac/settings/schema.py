"""Every setting, with its type, range, description and plain default.

A recipe overrides the plain defaults, and `config/defaults.py` chooses the recipe. The descriptions are Markdown:
`tests/settings_tables.py` copies them into docs/reference/configuration.md.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert, field, structs, to_builtins


def doc(text: str) -> Meta:
    """Describe a setting that a resumed run may change."""
    return Meta(description=text)


def fixed(text: str) -> Meta:
    """Describe a setting that a resumed run must keep, because its saved state or its scores depend on the value."""
    return Meta(description=text, extra={"fixed": True})


Count = Annotated[int, Meta(ge=0, le=10**15)]
Size = Annotated[int, Meta(ge=1, le=10**15)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
NonNegative = Annotated[float, Meta(ge=0, le=1e15)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Width = Annotated[int, Meta(ge=1, le=16384)]
Widths = Annotated[tuple[Width, ...], Meta(min_length=1, max_length=16)]
SmallCount = Annotated[int, Meta(ge=1, le=16)]
ProcessCount = Annotated[int, Meta(ge=0, le=1024)]
ObservationKeys = Annotated[tuple[str, ...], Meta(min_length=1)]
Options = Annotated[int, Meta(ge=2, le=10**6)]
Bound = float | tuple[float, ...]  # one bound for all dimensions, or one for each dimension
ENDLESS = 10**12  # the budget in steps of a run that has only a budget in minutes
MAX_EPISODE_STEPS = 100_000
EpisodeSteps = Annotated[int, Meta(ge=1, le=MAX_EPISODE_STEPS)]
UPDATES_PER_VERSION = 20
SLICE_STEPS = 250
GIVEN = "given"  # the value of `policy.base` for a base that the caller runs
# An entry in the kwargs of a user's network, in a run from before format 4. It holds that run's soft-module sizes.
EARLIER_SIZES = "earlier_sizes"


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base class of a group of settings. A group cannot be changed, and it refuses unknown keys."""


class Wrapper(Section, frozen=True):
    """A Gymnasium wrapper that is put around a task's environment."""

    kind: str = field(name="class")  # as module:Class
    kwargs: dict[str, Any] = field(default_factory=dict)


class DeclaredArray(Section, frozen=True):
    """The shape, type and bounds of an external task's observation or action. `choices` declares discrete actions."""

    shape: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    dtype: str = "float32"
    low: Bound | None = None
    high: Bound | None = None
    choices: Options | tuple[Options, ...] | None = None  # for all entries of `shape`, or for each entry


def declared_parts(action: Any) -> Any:
    """Turn an external task's `action` into a `DeclaredArray`, or into a dict or a tuple of further such parts."""
    if isinstance(action, list | tuple):
        return tuple(map(declared_parts, action))
    if isinstance(action, dict) and action and all(map(_is_declaration, action.values())):
        return {key: declared_parts(part) for key, part in action.items()}
    return convert(action, DeclaredArray)


def _is_declaration(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list | tuple) and any(map(_is_declaration, value)))


class External(Section, frozen=True):
    """The spaces and the time limit of a task that runs in a user's own loop. mtsac never builds or steps that task."""

    observation: dict[str, Any]  # one `DeclaredArray`, or one for each observation key
    action: Any  # one `DeclaredArray`, or a mapping or a list of the action's parts
    max_steps: EpisodeSteps
    fps: Positive | None = None  # the control rate, in steps a second. Datasets are checked against it.

    def __post_init__(self) -> None:
        """Write out the action's defaults, so that two spellings of one action compare as equal."""
        try:
            structs.force_setattr(self, "action", to_builtins(declared_parts(self.action)))
        except ValidationError as error:
            raise ValueError(f"in 'action': {error}") from None

    @property
    def arrays(self) -> dict[str, DeclaredArray]:
        """Return the declared array of each observation key. An observation that is one array has the key ""."""
        has_keys = all(isinstance(value, dict) for value in self.observation.values())
        return convert(self.observation if has_keys else {"": self.observation}, dict[str, DeclaredArray])


class Task(Section, frozen=True):
    """One entry of `tasks`: how to make a task's environment, and when to train on the task."""

    name: Annotated[str, Meta(max_length=200)]
    suite: str  # the plug-in that makes the environment
    gym: str | None = None  # a Gymnasium id
    dmc: str | None = None  # a DeepMind Control task, as domain-task
    vector: str | None = None  # the function that makes a batched simulator, as module:callable
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()  # innermost first
    instances: Literal[1] | None = None  # 1 marks hardware, which is made once and then treated as an external task
    external: External | None = None
    collect: bool | tuple[Count, Count | None] = True  # always, never, or between two steps of the run
    acts_as: str | None = field(name="as", default=None)  # if never collected: the task whose head acts in this task
    time_limit: EpisodeSteps | None = None  # the step at which time is up, even if the task calls that `terminated`
    # Where the entry leaves out one of the fields below, a new run makes the task and fills the field in.
    return_range: tuple[float, float] | None = None  # the returns that give the normalised scores 0 and 1
    success_at: Literal["any", "last"] | None = None  # the steps of an episode at which a success counts
    action_range: tuple[Bound, Bound] | None = None  # the policy's action bounds, if they differ from the task's
    unwrap: tuple[str, ...] | None = None  # the class names of the wrappers to remove
    keeps_state: bool | None = None  # an episode depends on earlier ones, so each scored one needs a new environment
    shares_state: bool | None = None  # two instances in one process disturb each other, so they run one at a time
    observation_keys: tuple[str, ...] | None = None  # the keys of a Dict observation, in the policy's order
    # For each image that is not 8-bit: the values that become black and white.
    image_ranges: dict[str, tuple[float, float]] | None = None

    @property
    def id(self) -> str:
        """Return the name by which the task's suite makes it."""
        return self.gym or self.dmc or self.vector or self.name

    @property
    def is_external(self) -> bool:
        """Return whether the task runs on hardware or in a user's own loop."""
        return bool(self.external or self.instances)

    @property
    def phase(self) -> range:
        """Return the task's phase, which is the range of the run's steps during which the task is collected."""
        if self.collect is False:
            return range(0)
        first, end = (0, None) if self.collect is True else self.collect
        return range(first, 10**15 if end is None else end)

    @property
    def served_by(self) -> str:
        """Return the suite that handles the task during a run. For hardware, that is the suite `external`."""
        return "external" if self.is_external else self.suite

    def filled_from(self, other: "Task") -> "Task":
        """Return a copy in which each field of `PROBED` that is None has the value from `other`."""
        return structs.replace(self, **{key: getattr(other, key) for key in PROBED if getattr(self, key) is None})


# The fields of a `Task` that a new run fills in by making the task.
PROBED = (
    "return_range", "success_at", "action_range", "unwrap", "keeps_state", "shares_state", "observation_keys",
    "image_ranges", "external",
)  # fmt: skip


def count_collected(tasks: Sequence[Task]) -> int:
    """Count the tasks that are trained on. The result is at least 1."""
    return sum(bool(task.collect) for task in tasks) or 1


def has_phases(tasks: Sequence[Task]) -> bool:
    """Return whether the tasks form a sequence, in which some task is collected only during its own phase."""
    return any(isinstance(task.collect, tuple) for task in tasks)


class Source(Section, frozen=True):
    """One entry of `demonstrations`: a dataset, or episodes from a suite's scripted experts."""

    path: str | None = None
    task: str | None = None
    keys: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    select: str | tuple[str, ...] | None = None  # the dataset's own tasks, or named subsets of its episodes
    exclude: tuple[Count, ...] = ()  # episodes, as `mtsac episodes` numbers them
    observed: Literal["before", "after"] | None = None  # whether a row's observation is from before its action
    imitate: Literal["best", "all"] = "best"  # of the episodes of a log that has no success flags and no `expert`
    map: str | None = None  # a function from an `Episode` to an `Episode` or None, as module:callable
    ends_at_success: bool | None = None  # whether the task ends at its first success, if nothing else says so
    # The mismatches between the dataset and the task that the user knows of, and that are not refused.
    accept: tuple[Literal["missing", "units", "rate", "length", "rewards"], ...] = ()
    scripted: Annotated[int, Meta(ge=1, le=10_000)] | None = None  # the number of episodes for each task


class OwnRecipe(Section, frozen=True):
    """The content of a user's recipe file. A config carries this copy, so that the file is read only once."""

    path: str
    base: str | None  # the shipped recipe that this recipe builds on. With None, the tasks choose the base.
    settings: dict[str, Any]  # by dotted key

    @property
    def name(self) -> str:
        return PurePath(self.path).name


class MetaWorldSettings(Section, frozen=True):
    """The section `metaworld`: the rewards, goals and cameras of Meta-World's tasks."""

    reward_version: Annotated[
        Literal["v1", "v2", "sparse"],
        fixed("Which of Meta-World's reward functions is used. With `sparse`, the reward is v2's success flag."),
    ] = "v2"
    goals: Annotated[
        Literal["varied", "fixed"], fixed("`varied` gives each task 50 goals. `fixed` uses only the first of them.")
    ] = "varied"
    goal_seed: Annotated[
        Seed,
        fixed(
            "The seed of Meta-World's goals, as in `metaworld.MT10(seed)`. It also seeds the start states of other "
            "suites. Default: the value of `seed`."
        ),
    ] = 0
    protocol: Annotated[
        Literal["fast", "standard"],
        fixed(
            "With `standard`, the policy acts at every step and sees only the raw observation and the task's index, "
            "as in published work. `fast` allows an action repeat and derived features. Each has its own defaults."
        ),
    ] = "fast"
    lean: Annotated[
        bool,
        doc(
            "Use lean stepping, which is mtsac's faster way to step Meta-World and DeepMind Control. `false` uses "
            "those packages' own environments."
        ),
    ] = True
    cameras: Annotated[
        tuple[str, ...],
        fixed(
            "The [cameras](../guides/cameras.md) whose images the policy sees. With cameras, the policy also gets the "
            "observation key `hand`, and not the state."
        ),
    ] = ()
    image_size: Annotated[
        int, Meta(ge=8, le=1024), fixed("The width and height of each camera's images, in pixels.")
    ] = 64
    look: Annotated[
        Literal["plain", "stock"],
        fixed(
            "How the cameras' images are drawn. `plain` leaves out shadows, reflections, textures and the arm, and is "
            "far faster. `stock` is Meta-World's own look."
        ),
    ] = "plain"


class PolicySettings(Section, frozen=True):
    """The section `policy`: what the policy sees, and how often it acts."""

    action_repeat: Annotated[
        int,
        Meta(ge=1, le=100),
        fixed("Each action is held for this many simulator steps. One such choice of the policy is called a decision."),
    ] = 1
    features: Annotated[
        Literal["raw", "motion"],
        fixed(
            "What the networks get from an observation. `raw` is the observation itself. `motion` is for Meta-World: "
            "the current state, its change since the previous step, the goal and two relative positions."
        ),
    ] = "raw"
    normalize: Annotated[
        bool, fixed("Standardise the features by each task's running mean and standard deviation.")
    ] = True
    sees: Annotated[
        ObservationKeys | None, fixed("The keys of a Dict observation that the actor gets. null gives it every key.")
    ] = None
    image_size: Annotated[
        int,
        Meta(ge=8, le=4096),
        fixed("The policy scales an image down if one of its sides is longer than this many pixels."),
    ] = 96
    history: Annotated[
        int,
        Meta(ge=1, le=32),
        fixed(
            "The policy sees this many of the latest observations, and the actions that were executed between them. "
            "With `--init-from`, the default is the checkpoint's."
        ),
    ] = 1
    base: Annotated[
        str | None,
        fixed(
            "A frozen [base policy](../guides/base-policy.md), whose actions the run learns to improve: "
            "`module:callable`, an .onnx file, a checkpoint, or `given` if your loop passes its actions."
        ),
    ] = None
    residual: Annotated[
        float,
        Meta(gt=0, le=2),
        fixed("The largest change to the base's continuous actions, as a share of half the action range."),
    ] = 0.3


class SoftModuleSizes(Section, frozen=True):
    """The options that the family `soft_modules` takes in `network.kwargs`, with their ranges and defaults."""

    module_layers: Annotated[int, Meta(ge=2, le=16)] = 2  # the number of layers of modules
    modules: SmallCount = 2  # in each layer
    module_width: Width = 256
    router_hidden: Widths = (256, 256)  # the widths of the routing network's hidden layers


def _without_default_sizes(kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = structs.asdict(SoftModuleSizes())
    return {
        name: value
        for name, value in kwargs.items()
        if name not in defaults or defaults[name] != (tuple(value) if isinstance(value, list) else value)
    }


class NetworkSettings(Section, frozen=True):
    """The section `network`: the architecture of the actor and the critics."""

    family: Annotated[
        str,
        fixed(
            "The [architecture](methods.md#networks) of the networks: `mlp`, `multihead`, `separate`, `soft_modules`, "
            "`paco`, `moore`, `care`, `film`, or your own as `module:Class`."
        ),
    ] = "multihead"
    hidden: Annotated[
        Widths,
        fixed(
            "The widths of the actor's hidden layers. For `soft_modules`, these are the layers of the observation "
            "encoder."
        ),
    ] = (
        128,
        128,
    )
    critic_hidden: Annotated[
        Widths | None,
        fixed("The widths of the critics' hidden layers. null makes the critics follow `network.hidden`."),
    ] = None
    layer_norm: Annotated[
        bool, fixed("Apply LayerNorm, without a learned scale or shift, before each hidden ReLU.")
    ] = True
    kwargs: Annotated[dict[str, Any], fixed("Keyword arguments for the class that `network.family` names.")] = field(
        default_factory=dict
    )
    critic_family: Annotated[str | None, fixed("The architecture of the critics. null uses `network.family`.")] = None
    critic_kwargs: Annotated[
        dict[str, Any] | None,
        fixed(
            "Keyword arguments for the critics' class. null uses `network.kwargs`, unless `network.critic_family` is "
            "set."
        ),
    ] = None
    encoder: Annotated[
        str | None,
        fixed(
            "The network that turns an image into features: `conv`, or your own as `module:Class`. null flattens the "
            "image instead."
        ),
    ] = "conv"
    encoder_kwargs: Annotated[dict[str, Any], fixed("Keyword arguments for the encoder.")] = field(default_factory=dict)

    @property
    def critic_widths(self) -> tuple[int, ...]:
        """Return the widths of the critics' hidden layers, also if `critic_hidden` is None."""
        return self.critic_hidden or self.hidden

    @property
    def canonical(self) -> "NetworkSettings":
        """Return these settings in a form that can be compared, whether or not a default was written out."""
        kwargs, critic_kwargs = self.kwargs, self.critic_kwargs
        if self.family == "soft_modules":
            kwargs = _without_default_sizes(kwargs)
        if critic_kwargs is not None and (self.critic_family or self.family) == "soft_modules":
            critic_kwargs = _without_default_sizes(critic_kwargs)
            if critic_kwargs == ({} if self.critic_family else kwargs):  # what null stands for
                critic_kwargs = None
        return structs.replace(self, critic_hidden=self.critic_widths, kwargs=kwargs, critic_kwargs=critic_kwargs)


class TrainSettings(Section, frozen=True):
    """The section `train`: the budget, the pace of updates, exploration, and what a run starts from."""

    total_steps: Annotated[
        Count,
        doc(
            "The budget in simulator steps, summed over all tasks. Every step of a repeated action counts. With 0, the "
            "run trains offline: it makes `train.offline_updates` updates on its demonstrations, and ends."
        ),
    ] = 100_000
    max_minutes: Annotated[
        Positive | None,
        doc(
            "The budget in minutes of wall-clock time, summed over resumes. Training ends when either budget is spent."
        ),
    ] = None
    stop_at: Annotated[
        float | None,
        doc(
            "End training when the best version reaches this score. The score is the normalised score if there is "
            "one, else the success rate, else the return. If the suite has an official evaluation, that must confirm "
            "the score."
        ),
    ] = None
    warmup_steps: Annotated[Count, doc("The number of steps with random actions before the first update.")] = 1000
    varied_warmup: Annotated[
        bool,
        doc(
            "Each episode of the warm-up draws how large its random actions are, and for how long each is held. "
            "Otherwise the actions are close to uniform."
        ),
    ] = False
    offline_updates: Annotated[
        Count, doc("The number of updates on the demonstrations alone, before the first step is collected.")
    ] = 0
    updates_per_step: Annotated[
        NonNegative, doc("The number of critic updates for each simulator step (the update-to-data ratio).")
    ] = 0.5
    spare_updates_per_step: Annotated[
        NonNegative,
        doc(
            "Up to this many extra updates for each simulator step. The learner makes them only while it would "
            "otherwise wait for the collectors."
        ),
    ] = 0.0
    episode_steps: Annotated[
        EpisodeSteps,
        doc(
            "A training episode is truncated after this many steps, and its value is bootstrapped. The default rises "
            "to a task's time limit if that is longer."
        ),
    ] = 10_000
    balance: Annotated[
        Literal["even", "success"],
        doc(
            "How collection and batches are shared among the tasks. `even` gives equal shares. `success` weighs each "
            "task by 1.25 minus its training success rate (or its normalised return), so that failing tasks get more."
        ),
    ] = "even"
    guided_share: Annotated[
        Fraction,
        doc(
            "In up to this share of a failing task's episodes, the policy acts for a while as it would in a task that "
            "it has solved."
        ),
    ] = 0.0
    pushed_share: Annotated[
        Fraction,
        doc(
            "While a task is [stuck or on a plateau](architecture.md#exploration), random offsets are added to the "
            "actions in this share of its episodes."
        ),
    ] = 0.0
    noise_hold: Annotated[
        float,
        Meta(ge=1, le=1000),
        doc(
            "Exploration keeps each draw of its noise for this many decisions, on average. 1 draws new noise for "
            "every decision."
        ),
    ] = 1.0
    longest_noise_hold: Annotated[
        int,
        Meta(ge=1, le=1000),
        doc(
            "Above `train.noise_hold`, this makes a few draws of the noise [last longer](architecture.md#exploration), "
            "up to about this many decisions."
        ),
    ] = 1
    final_learning_rate: Annotated[
        Fraction,
        doc(
            "Each learning rate falls linearly over the budget, to this share of its first value. 1 keeps the rates "
            "constant."
        ),
    ] = 1.0
    device: Annotated[
        str,
        doc(
            "Where the learner runs: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` uses CUDA if a trial round is "
            "faster there, unless `train.deterministic` is set."
        ),
    ] = "auto"
    compile: Annotated[
        bool | Literal["auto"],
        doc(
            "Compile the update, which makes it faster. `auto` compiles unless the run is too short to win back the "
            "time. Even then it uses an update that an earlier run has compiled."
        ),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        doc(
            "The precision of matrix products in the compiled update. `auto` uses `bfloat16` on CPUs that support it "
            "in hardware, unless the networks are small. On a GPU, it uses TF32."
        ),
    ] = "auto"
    threads: Annotated[
        int,
        Meta(ge=1, le=1024),
        doc("The number of threads that the learner uses while that is faster. Default: half of the CPUs, up to 4."),
    ] = 1
    spare_threads: Annotated[
        int,
        Meta(ge=0, le=1024),
        doc(
            "Further threads that the learner uses while all of the run's own worker processes wait. A deterministic "
            "or `--inline` run uses none, and nor does a run with very small networks."
        ),
    ] = 0
    deterministic: Annotated[
        bool,
        doc(
            "Collect and learn in lock step. The same seed and the same number of workers then give the same final "
            "weights."
        ),
    ] = False
    max_debt: Annotated[
        Size,
        doc("The collectors wait while the learner is more than this many updates behind `train.updates_per_step`."),
    ] = 200
    save_every_seconds: Annotated[Positive, doc("How often the run saves the state that a resume continues from.")] = (
        120.0
    )
    teacher: Annotated[
        str | None,
        fixed(
            "A policy to imitate: a checkpoint, an .onnx file or `module:callable`. This "
            "[teacher](../guides/cameras.md) labels the run's own episodes with the actions that it would take."
        ),
    ] = None
    init_from: Annotated[
        str | None, fixed("A checkpoint whose policy a new run starts from. `--init-from` sets this.")
    ] = None
    init_critics: Annotated[
        bool,
        fixed(
            "Also start from that run's critics and temperatures. `train.init_from` must then be a run folder that "
            "has its `resume/` folder."
        ),
    ] = False
    init_tasks: Annotated[
        dict[str, str],
        fixed(
            "Maps a task of this run to the task in `train.init_from` whose weights it starts with. Other tasks are "
            "matched by name."
        ),
    ] = field(default_factory=dict)
    actor_freeze_updates: Annotated[
        Count | None,
        doc(
            "With `train.init_from`, the actor is frozen for this many updates while its new critics learn. null "
            "means 2,000, or a quarter of the run if that is less. With `train.init_critics`, null means 0."
        ),
    ] = None

    @property
    def planned_updates(self) -> float:
        """Return the number of updates that the budget in steps pays for, without spare updates."""
        return max(self.total_steps - self.warmup_steps, 0) * self.updates_per_step + self.offline_updates

    def most_threads(self, is_small_update: bool) -> int:
        """Return the threads that the learner may use while the workers wait. Spare ones slow a small update down."""
        return self.threads if self.deterministic or is_small_update else self.threads + self.spare_threads

    @property
    def is_offline(self) -> bool:
        """Return whether the run collects nothing, and learns from its demonstrations alone."""
        return self.total_steps == 0

    def progress(self, steps: int, seconds: float, updates: float = ENDLESS) -> float:
        """Return the share of the budget that is spent, from 0 to 1. Of the two budgets, the larger share counts.

        An offline run's budget is in updates, and not in steps.
        """
        share_of_work = updates / max(self.offline_updates, 1) if self.is_offline else steps / self.total_steps
        share_of_minutes = seconds / 60 / self.max_minutes if self.max_minutes else 0.0
        return min(1.0, max(share_of_work, share_of_minutes))

    def learning_rate_share(self, progress: float) -> float:
        """Return the factor on every learning rate when the share `progress` of the budget is spent."""
        return 1 - (1 - self.final_learning_rate) * progress


class SacSettings(Section, frozen=True):
    """The section `sac`: the hyperparameters of SAC and of every other off-policy algorithm."""

    batch_size: Annotated[
        int, Meta(ge=1, le=2**20), doc("The number of transitions in one update, summed over all tasks.")
    ] = 256
    replay_size: Annotated[
        Size,
        fixed(
            "The number of transitions that the replay buffer holds for each task. The default shrinks to fit a "
            "quarter of the memory."
        ),
    ] = 200_000
    discount: Annotated[
        float,
        Meta(ge=0, lt=1),
        fixed(
            "The discount factor. It applies once for each decision, and not for each simulator step. The default "
            "follows the tasks' time limits, if every task has one."
        ),
    ] = 0.99
    horizon_growth: Annotated[
        float,
        Meta(ge=1, le=100),
        doc(
            "A task's horizon, 1 / (1 - discount), grows by this factor if its policy [turns out "
            "short-sighted](#a-horizon-that-is-too-short). 1 keeps the discount constant."
        ),
    ] = 1.0
    n_step: Annotated[
        SmallCount,
        fixed("The n of n-step returns: a target sums the rewards of this many decisions before it bootstraps."),
    ] = 1
    actor_learning_rate: Annotated[Positive, doc("The learning rate of the actor.")] = 1e-3
    critic_learning_rate: Annotated[Positive, doc("The learning rate of the critics.")] = 1e-3
    temperature_learning_rate: Annotated[
        NonNegative, doc("The learning rate of each task's log-temperature. 0 keeps the temperatures constant.")
    ] = 1e-3
    initial_temperature: Annotated[
        Positive, doc("Each task's temperature at the start. The temperature is the weight of the entropy bonus.")
    ] = 0.1
    target_entropy: Annotated[
        float,
        Meta(ge=-100, lt=0.69),
        doc(
            "The entropy that the temperature is tuned to reach, for each action dimension. For n discrete actions, a "
            "value h gives the target log(n) · exp(h) / 2."
        ),
    ] = -1.0
    entropy_decline: Annotated[
        float, Meta(ge=0, le=100), doc("The target entropy falls linearly by this much over the budget.")
    ] = 0.0
    tau: Annotated[
        float,
        Meta(gt=0, le=1),
        doc("The Polyak coefficient: at each update, the target networks move this share of the way to the critics."),
    ] = 0.01
    actor_every: Annotated[int, Meta(ge=1, le=64), doc("The number of critic updates for each actor update.")] = 2
    twin_value: Annotated[
        Literal["min", "mean"],
        doc("How the critics' values are combined into one value: by their minimum or by their mean."),
    ] = "min"
    critic_loss: Annotated[Literal["mse", "huber"], doc("The loss on the critics' TD error.")] = "mse"
    max_grad_norm: Annotated[
        Positive | None, doc("Each network's gradient is clipped to this norm. null clips nothing.")
    ] = None
    weight_decay: Annotated[
        Fraction,
        doc(
            "Before each step of any optimiser, the weights shrink by this share of the learning rate, as in AdamW. A "
            "weight without a gradient, such as one of an absent task's head, stays."
        ),
    ] = 0.0
    reward_scale: Annotated[Positive, fixed("Every reward is multiplied by this number.")] = 1.0
    normalize_rewards: Annotated[
        bool,
        fixed(
            "Divide each task's rewards by the highest mean reward that one of its episodes has had so far. The "
            "divisor is at least 0.1."
        ),
    ] = False
    normalize_returns: Annotated[
        bool,
        fixed(
            "Scale each task's rewards so that its largest discounted return so far is 10. If `sac.normalize_rewards` "
            "is set, that setting applies instead."
        ),
    ] = False
    success_weight: Annotated[
        float,
        Meta(ge=1, le=1e6),
        doc(
            "The sampler `success` draws the transitions of successful episodes up to this many times as often as "
            "other transitions. It raises their share of a task's batch to 30% at most."
        ),
    ] = 1.0
    imitation: Annotated[
        NonNegative,
        doc(
            "The weight of behaviour cloning in the actor's loss. That term is the squared error to the action of a "
            "demonstration, a correction or a teacher."
        ),
    ] = 0.0
    final_imitation: Annotated[
        float,
        Meta(gt=0, le=1),
        doc(
            "`sac.imitation` falls exponentially over the budget of steps, to this share of its first value. It does "
            "not fall while a run is offline."
        ),
    ] = 1.0
    residual_penalty: Annotated[
        NonNegative,
        doc(
            "With `policy.base`: the weight of the squared residual in the actor's loss, which keeps it near the base. "
            "A run with a base has 0.1."
        ),
    ] = 0.0
    residual_updates: Annotated[
        Count,
        doc("With `policy.base`: the bound on the residual grows from 0 to `policy.residual` over this many updates."),
    ] = 2000
    temperature_weights: Annotated[
        bool,
        doc(
            "Weigh each task's losses by N · softmax(-log temperature), where N is the number of tasks. A task with a "
            "low temperature then counts more, as in Soft Modularization."
        ),
    ] = False
    hindsight: Annotated[
        int,
        Meta(ge=0, le=16),
        doc(
            "The number of [relabelled goals](#hindsight) that are drawn for each real goal (hindsight experience "
            "replay). Default: 4 if a task has Gymnasium's goal interface."
        ),
    ] = 0
    critics: Annotated[SmallCount, fixed("The number of critics in the ensemble.")] = 2
    critics_see: Annotated[
        ObservationKeys | None,
        fixed("The keys of a Dict observation that the critics get. null gives them the keys that the actor gets."),
    ] = None
    objective: Annotated[
        str,
        fixed(
            "The losses: `sac` for the algorithm's own, `categorical` for [distributional "
            "critics](methods.md#categorical-critics), or your own `mtsac.Objective` as `module:Class`."
        ),
    ] = "sac"
    objective_kwargs: Annotated[dict[str, Any], doc("Keyword arguments for the objective.")] = field(
        default_factory=dict
    )
    optimizer: Annotated[
        str, fixed("The optimiser: `adam`, `adamw`, or your own `mtsac.Optimizer` as `module:Class`.")
    ] = "adam"
    optimizer_kwargs: Annotated[dict[str, Any], doc("Keyword arguments for the optimiser.")] = field(
        default_factory=dict
    )
    sampler: Annotated[
        str,
        doc(
            "How batches are drawn from the replay buffer: `success`, `uniform`, `prioritized`, or your own "
            "`mtsac.Sampler` as `module:Class`."
        ),
    ] = "success"
    sampler_kwargs: Annotated[dict[str, Any], doc("Keyword arguments for the sampler.")] = field(default_factory=dict)
    gradient_rule: Annotated[
        str,
        fixed(
            "How the tasks' gradients are combined: `mean`, `pcgrad`, `cagrad`, `famo`, or your own "
            "`mtsac.GradientRule` as `module:Class`."
        ),
    ] = "mean"
    gradient_rule_kwargs: Annotated[dict[str, Any], doc("Keyword arguments for the gradient rule.")] = field(
        default_factory=dict
    )
    gradient_rule_for: Annotated[
        Literal["both", "actor", "critics"],
        doc("The networks whose gradients the rule combines. The gradients of the other networks are averaged."),
    ] = "both"


class A3cSettings(Section, frozen=True):
    """The section `a3c`: the hyperparameters of A3C."""

    rollout_steps: Annotated[
        int, Meta(ge=1, le=100_000), doc("A worker computes one gradient from at most this many decisions.")
    ] = 32
    discount: Annotated[Fraction, fixed("The discount factor. It applies once for each decision.")] = 0.99
    gae_lambda: Annotated[Fraction, doc("The λ of generalised advantage estimation. 1 gives plain n-step returns.")] = (
        0.95
    )
    entropy_weight: Annotated[NonNegative, doc("The weight of the entropy bonus in the loss.")] = 0.01
    value_weight: Annotated[NonNegative, doc("The weight of the critic's squared error in the loss.")] = 0.5
    reward_scale: Annotated[Positive, fixed("Every reward is multiplied by this number.")] = 1.0
    max_grad_norm: Annotated[
        Positive | None, doc("The gradient of each optimiser step is clipped to this norm. null clips nothing.")
    ] = 1.0
    optimizer: Annotated[
        Literal["adam", "rmsprop"],
        fixed("The optimiser. It runs in the trainer, and applies the gradients of all workers."),
    ] = "adam"
    learning_rate: Annotated[
        Positive, doc("The learning rate at the start. `train.final_learning_rate` says how far it falls.")
    ] = 7e-4
    max_staleness: Annotated[
        Count, doc("A gradient is rejected if its weights are more than this many optimiser steps old.")
    ] = 32
    pushes_per_step: Annotated[
        int, Meta(ge=1, le=4096), doc("The number of gradients that the trainer gathers for one optimiser step.")
    ] = 1
    combine: Annotated[Literal["mean", "sum"], doc("How the gradients of one optimiser step are combined.")] = "mean"


class WorkerSettings(Section, frozen=True):
    """The section `workers`: the processes that collect and score, and how they reach the trainer."""

    collectors: Annotated[
        ProcessCount,
        doc(
            "The number of processes that the run starts to collect training episodes. Set 0 if you start them "
            "yourself. The default follows the number of CPUs."
        ),
    ] = 1
    evaluators: Annotated[
        ProcessCount,
        doc(
            "The number of processes that the run starts to score the policy. Set 0 if you start them yourself. The "
            "default follows the number of CPUs."
        ),
    ] = 1
    chunk_episodes: Annotated[
        int,
        Meta(ge=1, le=256),
        doc(
            "The number of episodes that a collector runs side by side. Their steps go to the trainer together, as "
            "one chunk."
        ),
    ] = 2
    timeout_seconds: Annotated[
        float, Meta(ge=2, le=1e6), doc("A worker is replaced if it makes no progress for this long.")
    ] = 30.0
    launcher: Annotated[
        Literal["local", "ray"], doc("How the workers are started: as local processes, or through Ray.")
    ] = "local"
    ray_address: Annotated[
        str | None,
        doc("The address of the Ray cluster to join. With null, the launcher `ray` starts Ray on this machine."),
    ] = None
    bind: Annotated[
        str, doc("The IPv4 address that the trainer listens on. With `workers.ray_address`, the default is `0.0.0.0`.")
    ] = "127.0.0.1"
    port: Annotated[
        int,
        Meta(ge=0, le=65535),
        doc(
            "The port that the trainer listens on. 0 picks a free port from the path of the run folder, and keeps "
            "that port when the run resumes."
        ),
    ] = 0
    advertise: Annotated[str | None, doc("The host that workers connect to. null derives it from `workers.bind`.")] = (
        None
    )


class EvalSettings(Section, frozen=True):
    """The section `eval`: when and how the policy is scored."""

    every_steps: Annotated[
        Size, doc("The number of simulator steps between two versions of the policy that are offered for scoring.")
    ] = 5000
    step_share: Annotated[
        Positive | None,
        doc(
            "Spaces the evaluations by their cost. With 0.1, an evaluation of N steps is followed by 10 N training "
            "steps. `eval.every_steps` then places only the first evaluation."
        ),
    ] = None
    averaged_updates: Annotated[
        Count,
        doc(
            "During training, score a running mean of the weights over about this many updates. 0 scores the latest "
            "weights."
        ),
    ] = 0
    episodes: Annotated[
        int,
        Meta(ge=0, le=100_000),
        fixed("The number of episodes for each task in one evaluation. 0 turns scoring off."),
    ] = 10
    max_steps: Annotated[
        EpisodeSteps,
        fixed(
            "An evaluation episode is truncated after this many steps. The default rises to a task's time limit if "
            "that is longer."
        ),
    ] = 10_000
    stop_at_success: Annotated[
        bool, fixed("End an evaluation episode at its first success. Its return then lacks the later rewards.")
    ] = False
    final_scores: Annotated[
        bool,
        doc(
            "At the end of a run, break ties for the best version. Then give the best and the last version their "
            "[official and unseen scores](evaluation.md)."
        ),
    ] = True
    score_all: Annotated[
        bool,
        doc(
            "Score every version that is offered, even if scoring falls behind. Versions that wait are kept on disk. "
            "Sweeps and task sequences set this."
        ),
    ] = False
    keep_top: Annotated[
        int, Meta(ge=0, le=1000), doc("Also keep this many of the best checkpoints, in the run's `top/` folder.")
    ] = 0


class LogSettings(Section, frozen=True):
    """The section `log`: what a run logs, and where."""

    every_seconds: Annotated[Positive, doc("How often a row is added to `metrics.jsonl`.")] = 10.0
    tensorboard: Annotated[bool, doc("Write TensorBoard events, if the extra `tensorboard` is installed.")] = True
    label: Annotated[str | None, doc("The name of this run's method in reports.")] = None
    sinks: Annotated[
        dict[str, dict[str, Any] | None],
        doc(
            "Further places to send the logs to. Maps `wandb`, or your own `mtsac.Sink` as `module:Class`, to its "
            "keyword arguments."
        ),
    ] = field(default_factory=dict)
    info: Annotated[tuple[str, ...], doc("Keys of a task's `info` dict. Their values are added to the metrics.")] = ()


# The defaults of these settings depend on what the tasks turn out to be. They are provisional until the tasks are made.
FOLLOW_THE_TASKS = frozenset((
    "policy.normalize", "train.episode_steps", "train.noise_hold", "sac.discount", "sac.n_step", "sac.target_entropy",
    "sac.twin_value", "sac.objective", "sac.hindsight", "sac.imitation", "a3c.reward_scale", "eval.max_steps",
    "sac.actor_learning_rate", "sac.critic_learning_rate", "sac.weight_decay", "sac.tau", "sac.entropy_decline",
    "train.final_learning_rate", "train.offline_updates", "train.warmup_steps",
))  # fmt: skip


def is_off_policy(algorithm: str | None) -> bool:
    """Return whether an algorithm learns from a replay buffer. None means the default algorithm."""
    return algorithm != "a3c"


def is_callable_name(text: str | None) -> bool:
    """Return whether a base or a teacher is named as "module:callable", and not by a path."""
    return bool(text and re.fullmatch(r"\w[\w.]*:\w[\w.]*", text))


def algorithm_of(given: Mapping[str, Any]) -> str:
    """Name the algorithm that these settings ask for. The default is `imitation` with a teacher, and else `sac`."""
    return str(given.get("algorithm", "imitation" if given.get("train.teacher") else "sac"))


class Config(Section, frozen=True, kw_only=True, omit_defaults=True):
    """All the settings of a run. Make a config with `mtsac.load_config`, which fills in the defaults."""

    tasks: Annotated[
        tuple[Task, ...],
        fixed(
            "The tasks: `MT10`, `MT25`, `MT50`, `DMC10`, or a list of the entries that are described above. A resume "
            "may add tasks at the end."
        ),
    ]
    demonstrations: Annotated[
        tuple[Source, ...], fixed("The [datasets and scripted experts](../guides/demonstrations.md) to learn from.")
    ]
    seed: Annotated[Seed, fixed("The seed of the networks' first weights, of exploration and of sampling.")]
    algorithm: Annotated[
        str,
        fixed("The learning algorithm: `sac`, `td3`, `a3c`, `imitation`, or your own `mtsac.Agent` as `module:Class`."),
    ]
    algorithm_kwargs: Annotated[dict[str, Any], doc("Keyword arguments for the algorithm.")]
    recipe: Annotated[
        str | OwnRecipe,
        fixed("The [recipe](#recipes) that gives the other settings their defaults. Default: chosen by the tasks."),
    ] = field(default_factory=lambda: "general")  # `omit_defaults` would drop a plain default from stored configs
    metaworld: MetaWorldSettings
    policy: PolicySettings
    network: NetworkSettings
    train: TrainSettings
    sac: SacSettings
    a3c: A3cSettings
    workers: WorkerSettings
    eval: EvalSettings
    log: LogSettings
    # The values that the user did not give, by dotted key. They are computed again when the config gets an override,
    # and a resumed run replaces them with its stored values.
    defaults: dict[str, Any] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """Return whether two configs would train the same way."""
        return isinstance(other, Config) and self._compared == other._compared

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def _compared(self) -> object:
        """Return the values, and the keys whose values are provisional and may change once the tasks are made."""
        *values, defaults = structs.astuple(self)
        return values, FOLLOW_THE_TASKS & defaults.keys()

    @property
    def off_policy(self) -> bool:
        return is_off_policy(self.algorithm)

    @property
    def only_imitates(self) -> bool:
        return self.algorithm == "imitation"

    @property
    def collector_role(self) -> Literal["collect", "gradients"]:
        """Name the command that the training workers run. A3C's workers send gradients instead of transitions."""
        return "collect" if self.off_policy else "gradients"

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in self.tasks)

    @property
    def external(self) -> frozenset[int]:
        """Return the indices of the tasks that run on hardware or in a user's own loop."""
        return frozenset(index for index, task in enumerate(self.tasks) if task.is_external)

    @property
    def simulated(self) -> list[int]:
        """Return the indices of the tasks that mtsac's own workers step."""
        return [index for index, task in enumerate(self.tasks) if not task.is_external]

    @property
    def publish_every(self) -> int:
        """Return after how many updates the workers get new weights. A3C's gradients need the very newest weights."""
        return UPDATES_PER_VERSION if self.off_policy else 1

    @property
    def slice_steps(self) -> int | None:
        """Return after how many steps a collector pauses an episode and sends that slice. None never pauses one.

        In a deterministic run, a chunk must depend on nothing but its seed. A paused episode would be disturbed by
        any other instance that shares its state. Meta-World's episodes are short enough to be sent whole.
        """
        if self.train.deterministic or any(task.shares_state for task in self.tasks) or self._is_all_metaworld:
            return None
        return SLICE_STEPS

    @property
    def has_unknown_units(self) -> bool:
        """Return whether a feature that varies very little may still matter. In Meta-World's units, that is noise."""
        return not self._is_all_metaworld

    @property
    def _is_all_metaworld(self) -> bool:
        return all(task.served_by == "metaworld" for task in self.tasks)

    @property
    def is_scored(self) -> bool:
        """Return whether versions get scores. An offline run has no loop and no hardware that could play them."""
        return bool(self.eval.episodes) and not (self.train.is_offline and self.external)

    @property
    def scores_same_points(self) -> bool:
        """Return whether the steps at which the policy is scored must not depend on the machine's speed."""
        return self.eval.score_all or self.train.deterministic

    @property
    def paces_scores(self) -> bool:
        """Return whether `eval.step_share` decides when the policy is scored."""
        return bool(self.eval.step_share and self.eval.episodes) and not self.scores_same_points

    @property
    def held_out(self) -> dict[str, str]:
        """Map each task that is scored but never collected to the task whose head acts in it."""
        starts_as = self.train.init_tasks
        return {
            task.name: task.acts_as or starts_as.get(task.name, task.name) for task in self.tasks if not task.collect
        }

    @property
    def return_ranges(self) -> dict[str, tuple[float, float]]:
        return {task.name: task.return_range for task in self.tasks if task.return_range}

    @property
    def protocol(self) -> str | None:
        """Return the protocol that Meta-World scores are labelled with, or None if no task is from Meta-World.

        The label follows how the policy really acts, whatever `metaworld.protocol` says.
        """
        tasks = [task for task in self.tasks if task.suite == "metaworld"]
        if not tasks:
            return None
        sees_raw_state = self.policy.features == "raw" and not self.metaworld.cameras
        is_wrapped = any(task.wrappers for task in tasks)
        return "standard" if self.policy.action_repeat == 1 and sees_raw_state and not is_wrapped else "fast"

    @property
    def start_seed(self) -> int:
        """Return the seed of the start states, for the tasks of every suite."""
        return self.metaworld.goal_seed
