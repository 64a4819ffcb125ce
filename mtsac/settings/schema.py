"""Every setting, with its type, range, meaning and general default.

A recipe overrides these general defaults. `config/defaults.py` chooses it.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, field, structs


def doc(text: str) -> Meta:
    return Meta(description=text)


def fixed(text: str) -> Meta:
    """As `doc`, for a setting that the stored state or the scores depend on, so that a resume cannot change it."""
    return Meta(description=text, extra={"fixed": True})


Count = Annotated[int, Meta(ge=0, le=10**15)]
Size = Annotated[int, Meta(ge=1, le=10**15)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
NonNegative = Annotated[float, Meta(ge=0, le=1e15)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Width = Annotated[int, Meta(ge=1, le=16384)]
Widths = Annotated[tuple[Width, ...], Meta(min_length=1, max_length=16)]
Few = Annotated[int, Meta(ge=1, le=16)]
Processes = Annotated[int, Meta(ge=0, le=1024)]
Parts = Annotated[tuple[str, ...], Meta(min_length=1)]
Bound = float | tuple[float, ...]  # of all of an action's dimensions, or of each
ENDLESS = 10**12  # steps, under a budget of minutes
MAX_EPISODE_STEPS = 100_000
EpisodeSteps = Annotated[int, Meta(ge=1, le=MAX_EPISODE_STEPS)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Wrapper(Section, frozen=True):
    kind: str = field(name="class")
    kwargs: dict[str, Any] = field(default_factory=dict)


class DeclaredArray(Section, frozen=True):
    """An array of an external task, or with `choices`, its discrete actions."""

    shape: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    dtype: str = "float32"
    low: Bound | None = None
    high: Bound | None = None
    choices: Annotated[int, Meta(ge=2)] | None = None


class External(Section, frozen=True):
    """A task that mtsac never builds, probes or steps."""

    observation: dict[str, Any]  # one `DeclaredArray`, or several by name
    action: DeclaredArray
    max_steps: EpisodeSteps

    @property
    def parts(self) -> dict[str, DeclaredArray]:
        """An observation that is one array has the name ""."""
        is_one = not all(isinstance(value, dict) for value in self.observation.values())
        return convert({"": self.observation} if is_one else self.observation, dict[str, DeclaredArray])


class Task(Section, frozen=True):
    name: Annotated[str, Meta(max_length=200)]
    suite: str  # a part
    gym: str | None = None  # the id, in the Gymnasium suite
    dmc: str | None = None  # domain-task, in DeepMind Control
    vector: str | None = None  # what makes a batched simulator, as module:callable
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()  # innermost first
    instances: Literal[1] | None = None  # hardware, which is made once and then served as an external task
    external: External | None = None
    collect: bool | tuple[Count, Count | None] = True  # always, never, or from one step of the run up to another
    acts_as: str | None = field(name="as", default=None)  # whose head plays a task that is never collected
    # A new run fills these in from the task as it is made, where its entry does not.
    return_range: tuple[float, float] | None = None  # what counts as 0 and as 1
    success_at: Literal["any", "last"] | None = None  # of an episode's steps
    action_range: tuple[Bound, Bound] | None = None  # in which the policy acts, where that is not the task's bounds
    unwrap: tuple[str, ...] | None = None  # the classes of the wrappers that are taken off, by name
    keeps_state: bool | None = None  # from one episode to the next, so that each scored one needs a new instance
    observation_keys: tuple[str, ...] | None = None  # of a Dict observation, in the order in which the policy has them

    @property
    def id(self) -> str:
        """What its suite makes it by."""
        return self.gym or self.dmc or self.vector or self.name

    @property
    def is_external(self) -> bool:
        return bool(self.external or self.instances)

    @property
    def turn(self) -> range:
        """The steps of the run during which it is collected."""
        first, last = self.collect if isinstance(self.collect, tuple) else (0, None if self.collect else 0)
        return range(first, 10**15 if last is None else last)

    @property
    def served_by(self) -> str:
        """The suite that answers for it in a run."""
        return "external" if self.is_external else self.suite

    def filled_from(self, other: "Task") -> "Task":
        return structs.replace(self, **{key: getattr(other, key) for key in PROBED if getattr(self, key) is None})


PROBED = "return_range", "success_at", "action_range", "unwrap", "keeps_state", "observation_keys", "external"


def count_collected(tasks: Sequence[Task]) -> int:
    return sum(bool(task.collect) for task in tasks) or 1


def take_turns(tasks: Sequence[Task]) -> bool:
    return any(isinstance(task.collect, tuple) for task in tasks)


class Source(Section, frozen=True):
    """Of demonstrations: a dataset, or so many episodes a task from the suite's experts."""

    path: str | None = None
    task: str | None = None
    keys: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    scripted: Annotated[int, Meta(ge=1, le=10_000)] | None = None


class OwnRecipe(Section, frozen=True):
    """The content of a user's recipe file. A config carries it, so that the file is read only once."""

    path: str
    base: str | None  # the shipped recipe that it builds on. None: chosen by the tasks.
    settings: dict[str, Any]  # by dotted key

    @property
    def name(self) -> str:
        return PurePath(self.path).name


class MetaWorldSettings(Section, frozen=True):
    reward_version: Annotated[
        Literal["v1", "v2", "sparse"],
        fixed("Which of Meta-World's reward functions runs. `sparse` pays v2's success flag."),
    ] = "v2"
    goals: Annotated[Literal["varied", "fixed"], fixed("50 goals for each task, or only the first.")] = "varied"
    goal_seed: Annotated[
        Seed, fixed("Draws the goals, as in `metaworld.MT10(seed)`, and other suites' start states. Default: `seed`.")
    ] = 0
    protocol: Annotated[
        Literal["fast", "standard"],
        fixed(
            "`standard`: an action at every step, from the raw observation and the task's index. It adds to the recipe."
        ),
    ] = "fast"
    lean: Annotated[bool, doc("Use lean stepping. `false` forces stock Meta-World and DeepMind Control.")] = True
    cameras: Annotated[
        tuple[str, ...],
        fixed("[Those](cameras.md#meta-world) that the policy sees through, besides feeling its `hand`."),
    ] = ()
    image_size: Annotated[int, Meta(ge=8, le=1024), fixed("Of the cameras' square frames, in pixels.")] = 64
    look: Annotated[
        Literal["plain", "stock"], fixed("`plain` draws no shadows, reflections, textures or arm, and is far faster.")
    ] = "plain"


class PolicySettings(Section, frozen=True):
    action_repeat: Annotated[int, Meta(ge=1, le=100), fixed("Simulator steps for which an action is held.")] = 1
    features: Annotated[
        Literal["raw", "motion"],
        fixed("`motion` (Meta-World only): the frame, its change, the goal and two relative positions."),
    ] = "raw"
    normalize: Annotated[bool, fixed("Standardise features by each task's running statistics.")] = True
    sees: Annotated[Parts | None, fixed("The parts of a Dict observation that the actor gets. null: all.")] = None
    image_size: Annotated[
        int, Meta(ge=8, le=4096), fixed("An image with a longer side is scaled down, inside the policy.")
    ] = 96


class NetworkSettings(Section, frozen=True):
    family: Annotated[
        str,
        fixed(
            "`mlp`, `multihead`, `separate`, `soft_modules`, `paco`, `moore`, `care`, `film`, "
            "or your own as `module:Class`."
        ),
    ] = "multihead"
    hidden: Annotated[Widths, fixed("Hidden widths; for `soft_modules`, those of the observation encoder.")] = (
        128,
        128,
    )
    critic_hidden: Annotated[Widths | None, fixed("The critics' `hidden`. null: the same as the actor's.")] = None
    layer_norm: Annotated[bool, fixed("LayerNorm, without affine, before each hidden ReLU.")] = True
    module_layers: Annotated[int, Meta(ge=2, le=16), fixed("`soft_modules`: layers of modules.")] = 2
    modules: Annotated[Few, fixed("`soft_modules`: modules in each layer.")] = 2
    module_width: Annotated[Width, fixed("`soft_modules`: width of a module.")] = 256
    router_hidden: Annotated[Widths, fixed("`soft_modules`: hidden widths of the routing network.")] = (256, 256)
    kwargs: Annotated[dict[str, Any], fixed("The family's own keyword arguments.")] = field(default_factory=dict)
    critic_family: Annotated[str | None, fixed("The critics' `family`, where it differs from the actor's.")] = None
    critic_kwargs: Annotated[
        dict[str, Any] | None, fixed("The critics' `kwargs`. Without a `critic_family`, the default is the actor's.")
    ] = None
    encoder: Annotated[
        str | None, fixed("Turns images into numbers: `conv`, or your own as `module:Class`. null flattens them.")
    ] = "conv"
    encoder_kwargs: Annotated[dict[str, Any], fixed("Its keyword arguments.")] = field(default_factory=dict)


class TrainSettings(Section, frozen=True):
    total_steps: Annotated[Size, doc("Budget in simulator steps over all tasks, repeated frames included.")] = 100_000
    max_minutes: Annotated[Positive | None, doc("Budget in wall time, added up over resumes.")] = None
    stop_at: Annotated[
        float | None,
        doc(
            "Training ends when the best version has this normalised score, else success rate, else return, "
            "and its suite's official plan confirms it."
        ),
    ] = None
    warmup_steps: Annotated[Count, doc("Steps of random actions before the first update.")] = 1000
    offline_updates: Annotated[Count, doc("Updates on the demonstrations alone, before the first step.")] = 0
    updates_per_step: Annotated[NonNegative, doc("Critic updates for each simulator step.")] = 0.5
    spare_updates_per_step: Annotated[
        NonNegative, doc("Further ones, which the learner makes only while it would otherwise wait for collectors.")
    ] = 0.0
    episode_steps: Annotated[
        EpisodeSteps,
        doc("A training episode is cut, and bootstrapped, here. A task's longer time limit lifts the default."),
    ] = 10_000
    balance: Annotated[
        Literal["even", "success"],
        doc(
            "`success` collects and samples each task in proportion to 1.25 minus its training success, "
            "or normalised return."
        ),
    ] = "even"
    guided_share: Annotated[
        Fraction, doc("Share of a failing task's episodes in which a solved task's policy acts for a while.")
    ] = 0.0
    pushed_share: Annotated[
        Fraction, doc("Share of a stuck task's episodes in which random offsets are held on the action.")
    ] = 0.0
    noise_hold: Annotated[
        float, Meta(ge=1, le=1000), doc("Decisions for which a collector keeps its noise, on average.")
    ] = 1.0
    final_learning_rate: Annotated[
        Fraction, doc("Learning rates fall linearly to this share of themselves over the budget.")
    ] = 1.0
    device: Annotated[
        str, doc("`auto` (CUDA where there is one, unless `deterministic`), `cpu`, `cuda` or `cuda:N`.")
    ] = "auto"
    compile: Annotated[
        bool | Literal["auto"], doc("Compile the update. `auto` does unless the run is too short to repay it.")
    ] = "auto"
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        doc("Of the compiled update's matrix products. `auto` is `bfloat16` on CPUs that have it in hardware."),
    ] = "auto"
    threads: Annotated[
        int, Meta(ge=1, le=1024), doc("The most that the learner uses. Default: half of the CPUs, up to 4.")
    ] = 1
    deterministic: Annotated[bool, doc("Lock-step schedule: one seed and worker count, one final digest.")] = False
    publish_every: Annotated[Size, doc("Collectors get a new version after at least this many updates.")] = 20
    max_debt: Annotated[Size, doc("Collectors wait while the learner owes more updates than this.")] = 200
    save_every_seconds: Annotated[Positive, doc("How often the resume state is saved.")] = 120.0
    teacher: Annotated[
        str | None, fixed("A checkpoint that [labels](cameras.md#a-teacher) the run's own episodes with its actions.")
    ] = None
    init_from: Annotated[str | None, fixed("A checkpoint whose policy a new run starts from.")] = None
    init_critics: Annotated[
        bool, fixed("Also take the critics and temperatures. `init_from` must then be a run folder with its `resume/`.")
    ] = False
    init_tasks: Annotated[
        dict[str, str],
        fixed("For a task of this run, the task in `init_from` that it starts as. Default: the one of its name."),
    ] = field(default_factory=dict)
    actor_freeze_updates: Annotated[
        Count | None,
        doc(
            "With `init_from`, the actor waits so many updates for its new critics. "
            "null: 2,000, or a quarter of the run if that is less; 0 with `init_critics`."
        ),
    ] = None

    @property
    def planned_updates(self) -> float:
        return max(self.total_steps - self.warmup_steps, 0) * self.updates_per_step + self.offline_updates

    def progress(self, steps: int, seconds: float) -> float:
        """Of whichever budget is further spent, from 0 to 1."""
        return min(1.0, max(steps / self.total_steps, seconds / 60 / self.max_minutes if self.max_minutes else 0.0))

    def learning_rate_share(self, progress: float) -> float:
        return 1 - (1 - self.final_learning_rate) * progress


class SacSettings(Section, frozen=True):
    batch_size: Annotated[int, Meta(ge=1, le=2**20), doc("Transitions in an update, over all tasks.")] = 256
    replay_size: Annotated[
        Size, fixed("Stored transitions for each task. The default takes at most a quarter of the memory.")
    ] = 200_000
    discount: Annotated[
        float,
        Meta(ge=0, lt=1),
        fixed(
            "For each decision, not each simulator step. The default follows the tasks' time limits, if all have one."
        ),
    ] = 0.99
    n_step: Annotated[Few, fixed("Decisions whose rewards a target sums before it bootstraps.")] = 1
    actor_learning_rate: Annotated[Positive, doc("Of the actor.")] = 1e-3
    critic_learning_rate: Annotated[Positive, doc("Of the critics.")] = 1e-3
    temperature_learning_rate: Annotated[NonNegative, doc("Of the log-temperatures.")] = 1e-3
    initial_temperature: Annotated[Positive, doc("Each task's temperature at the start.")] = 0.1
    target_entropy: Annotated[
        float,
        Meta(ge=-100, lt=0.69),
        doc("For each action dimension, below 0.69. For n discrete actions it stands for log n · exp(this) / 2."),
    ] = -1.0
    entropy_decline: Annotated[
        float, Meta(ge=0, le=100), doc("The target entropy falls linearly by this much over the budget.")
    ] = 0.0
    tau: Annotated[float, Meta(gt=0, le=1), doc("How far the target critics move at each update.")] = 0.01
    actor_every: Annotated[int, Meta(ge=1, le=64), doc("Critic updates for each actor update.")] = 2
    twin_value: Annotated[Literal["min", "mean"], doc("How the critics' values are combined.")] = "min"
    critic_loss: Annotated[Literal["mse", "huber"], doc("The loss on the temporal difference.")] = "mse"
    max_grad_norm: Annotated[Positive | None, doc("Clips each network's gradient.")] = None
    reward_scale: Annotated[Positive, fixed("Multiplies every reward.")] = 1.0
    normalize_rewards: Annotated[
        bool, fixed("Divide by the task's highest mean reward of any episode so far (at least 0.1).")
    ] = False
    normalize_returns: Annotated[
        bool, fixed("Otherwise, scale each task's rewards so that its largest discounted return so far is 10.")
    ] = False
    success_weight: Annotated[
        float,
        Meta(ge=1, le=1e6),
        doc("The sampler `success` draws successes up to this many times as often, until they are 30% of a task's."),
    ] = 1.0
    imitation: Annotated[
        NonNegative,
        doc("Weight of the squared error to a demonstration's, correction's or teacher's action in the actor's loss."),
    ] = 0.0
    temperature_weights: Annotated[bool, doc("Weigh each task's losses by N · softmax(-log temperature).")] = False
    rescale_extremes: Annotated[bool, fixed("Standardise features however little they vary.")] = True
    hindsight: Annotated[
        int,
        Meta(ge=0, le=16),
        doc("Goals drawn for each real one, on tasks with Gymnasium's goal interface. Default, if any has it: 4."),
    ] = 0
    critics: Annotated[Few, fixed("How many critics are trained.")] = 2
    critics_see: Annotated[Parts | None, fixed("The parts that they get. null: those that the policy sees.")] = None
    objective: Annotated[
        str,
        fixed("The losses: `sac` for the algorithm's, `categorical`, or your own `mtsac.Objective` as `module:Class`."),
    ] = "sac"
    objective_kwargs: Annotated[dict[str, Any], doc("Its keyword arguments.")] = field(default_factory=dict)
    optimizer: Annotated[str, fixed("`adam`, `adamw`, or your own `mtsac.Optimizer` as `module:Class`.")] = "adam"
    optimizer_kwargs: Annotated[dict[str, Any], doc("Its keyword arguments.")] = field(default_factory=dict)
    sampler: Annotated[str, doc("`success`, `uniform`, `prioritized`, or your own `mtsac.Sampler`.")] = "success"
    sampler_kwargs: Annotated[dict[str, Any], doc("Its keyword arguments.")] = field(default_factory=dict)
    gradient_rule: Annotated[
        str, fixed("Combines the tasks' gradients: `mean`, `pcgrad`, `cagrad`, `famo`, or your own as `module:Class`.")
    ] = "mean"
    gradient_rule_kwargs: Annotated[dict[str, Any], doc("Its keyword arguments.")] = field(default_factory=dict)
    gradient_rule_for: Annotated[
        Literal["both", "actor", "critics"], doc("Whose gradients it combines. The other's are averaged.")
    ] = "both"


class A3cSettings(Section, frozen=True):
    rollout_steps: Annotated[int, Meta(ge=1, le=100_000), doc("Most decisions behind one gradient.")] = 32
    discount: Annotated[Fraction, fixed("For each decision.")] = 0.99
    gae_lambda: Annotated[Fraction, doc("GAE's λ; 1 gives plain n-step returns.")] = 0.95
    entropy_weight: Annotated[NonNegative, doc("Of the entropy bonus in the loss.")] = 0.01
    value_weight: Annotated[NonNegative, doc("Of the critic's squared error in the loss.")] = 0.5
    reward_scale: Annotated[Positive, fixed("Multiplies every reward.")] = 1.0
    max_grad_norm: Annotated[Positive | None, doc("Clips the gradient of each optimiser step.")] = 1.0
    optimizer: Annotated[Literal["adam", "rmsprop"], fixed("The one optimiser, in the trainer.")] = "adam"
    learning_rate: Annotated[Positive, doc("At the start; see `train.final_learning_rate`.")] = 7e-4
    max_staleness: Annotated[Count, doc("A gradient from more optimiser steps ago is rejected.")] = 32
    pushes_per_step: Annotated[int, Meta(ge=1, le=4096), doc("Gradients that make one optimiser step.")] = 1
    combine: Annotated[Literal["mean", "sum"], doc("How those gradients are combined.")] = "mean"


class WorkerSettings(Section, frozen=True):
    collectors: Annotated[Processes, doc("To start; 0 if they join from outside. Default: follows the CPUs.")] = 1
    evaluators: Annotated[Processes, doc("To start; 0 if they join from outside. Default: follows the CPUs.")] = 1
    chunk_episodes: Annotated[int, Meta(ge=1, le=256), doc("Episodes that a collector runs as one batch.")] = 2
    turn_steps: Annotated[
        Size | None, doc("An episode pauses after so many steps in a chunk, and goes on in a later one. null: never.")
    ] = 250
    timeout_seconds: Annotated[
        float, Meta(ge=2, le=1e6), doc("A worker that makes no progress for this long is replaced.")
    ] = 30.0
    launcher: Annotated[Literal["local", "ray"], doc("What starts the workers.")] = "local"
    ray_address: Annotated[str | None, doc("The Ray cluster to join. Without it, a local Ray starts.")] = None
    bind: Annotated[str, doc("The IPv4 address that the trainer listens on. With `ray_address`: `0.0.0.0`.")] = (
        "127.0.0.1"
    )
    port: Annotated[
        int, Meta(ge=0, le=65535), doc("0 picks a free one by the run's folder, and keeps it over resumes.")
    ] = 0
    advertise: Annotated[str | None, doc("The host that workers dial. Default: from `bind`.")] = None


class EvalSettings(Section, frozen=True):
    every_steps: Annotated[Size, doc("How often a version is offered for scoring.")] = 5000
    step_share: Annotated[
        Positive | None,
        doc("After the first, offer a version whenever the last score's steps are this share of those trained since."),
    ] = None
    averaged_updates: Annotated[
        Count, doc("Those offered during training have the mean weights of about so many updates. 0: the latest.")
    ] = 0
    episodes: Annotated[int, Meta(ge=0, le=100_000), fixed("Episodes for each task. 0 scores nothing.")] = 10
    max_steps: Annotated[
        EpisodeSteps,
        fixed("An episode that its task has not ended is cut here. A longer time limit lifts the default."),
    ] = 10_000
    stop_at_success: Annotated[bool, fixed("End an episode at its first success. Cuts the return short.")] = False
    final_scores: Annotated[
        bool,
        doc("End a run by breaking ties, and with the official and unseen scores of the best and the last version."),
    ] = True
    score_all: Annotated[bool, doc("Skip no due version: those that wait go to disk. Sweeps and sequences set it.")] = (
        False
    )
    keep_top: Annotated[int, Meta(ge=0, le=1000), doc("Also keep this many of the best checkpoints in `top/`.")] = 0


class LogSettings(Section, frozen=True):
    every_seconds: Annotated[Positive, doc("How often a row is added to `metrics.jsonl`.")] = 10.0
    tensorboard: Annotated[bool, doc("Write TensorBoard events, if the extra is installed.")] = True
    label: Annotated[str | None, doc("What reports call this method.")] = None
    sinks: Annotated[
        dict[str, dict[str, Any] | None],
        doc("Where else the logs go: `wandb`, or your own `mtsac.Sink` as `module:Class`, each with its kwargs."),
    ] = field(default_factory=dict)
    info: Annotated[tuple[str, ...], doc("Keys of a task's `info` whose numbers go into the metrics.")] = ()


# The defaults of these follow what the tasks turn out to be, so they stand in until a run has made its tasks.
FOLLOW_THE_TASKS = frozenset((
    "policy.normalize", "train.episode_steps", "train.noise_hold", "sac.discount", "sac.n_step", "sac.target_entropy",
    "sac.twin_value", "sac.objective", "sac.hindsight", "sac.imitation", "a3c.reward_scale", "eval.max_steps",
))  # fmt: skip


def is_off_policy(algorithm: str | None) -> bool:
    """None stands for the default."""
    return algorithm != "a3c"


def algorithm_of(given: Mapping[str, Any]) -> str:
    return str(given.get("algorithm", "imitation" if given.get("train.teacher") else "sac"))


class Config(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A resolved config. Make one with `mtsac.load_config`, which fills in the defaults."""

    tasks: Annotated[
        tuple[Task, ...],
        fixed("`MT10`, `MT25`, `MT50`, `DMC10`, or a list of entries, as described above. A resume may add some."),
    ]
    demonstrations: Annotated[
        tuple[Source, ...], fixed("[Datasets and scripted experts](demonstrations.md) to learn from.")
    ]
    seed: Annotated[Seed, fixed("Seeds the networks, exploration and sampling.")]
    algorithm: Annotated[str, fixed("`sac`, `td3`, `a3c`, `imitation`, or your own `mtsac.Agent` as `module:Class`.")]
    algorithm_kwargs: Annotated[dict[str, Any], doc("Its keyword arguments.")]
    recipe: Annotated[
        str | OwnRecipe,
        fixed("The [recipe](#recipes) that gives the defaults. The default is chosen by the tasks."),
    ] = field(default_factory=lambda: "general")  # unlike a plain default, this one is always written out
    metaworld: MetaWorldSettings
    policy: PolicySettings
    network: NetworkSettings
    train: TrainSettings
    sac: SacSettings
    a3c: A3cSettings
    workers: WorkerSettings
    eval: EvalSettings
    log: LogSettings
    # The values that nobody gave, by dotted key. They follow later overrides, and give way to a resumed run's own.
    defaults: dict[str, Any] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """Equal configs train alike."""
        return isinstance(other, Config) and self._experiment == other._experiment

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def _experiment(self) -> object:
        return structs.astuple(self)[:-1], FOLLOW_THE_TASKS & self.defaults.keys()

    @property
    def off_policy(self) -> bool:
        return is_off_policy(self.algorithm)

    @property
    def only_imitates(self) -> bool:
        return self.algorithm == "imitation"

    @property
    def collector_role(self) -> Literal["collect", "gradients"]:
        return "collect" if self.off_policy else "gradients"

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in self.tasks)

    @property
    def external(self) -> frozenset[int]:
        """The tasks whose episodes come from users' own loops."""
        return frozenset(index for index, task in enumerate(self.tasks) if task.is_external)

    @property
    def simulated(self) -> list[int]:
        return [index for index, task in enumerate(self.tasks) if not task.is_external]

    @property
    def scores_same_points(self) -> bool:
        return self.eval.score_all or self.train.deterministic

    @property
    def paces_scores(self) -> bool:
        return bool(self.eval.step_share and self.eval.episodes) and not self.scores_same_points

    @property
    def held_out(self) -> dict[str, str]:
        """The tasks that are only scored, each with the head that acts in it."""
        names = self.train.init_tasks
        return {task.name: task.acts_as or names.get(task.name, task.name) for task in self.tasks if not task.collect}

    @property
    def return_ranges(self) -> dict[str, tuple[float, float]]:
        return {task.name: task.return_range for task in self.tasks if task.return_range}

    @property
    def protocol(self) -> str | None:
        """What Meta-World scores are stamped with: it follows how the policy acts, whichever recipe was asked for."""
        tasks = [task for task in self.tasks if task.suite == "metaworld"]
        plain = (self.policy.action_repeat, self.policy.features) == (1, "raw") and not self.metaworld.cameras
        return ("standard" if plain and not any(task.wrappers for task in tasks) else "fast") if tasks else None

    @property
    def start_seed(self) -> int:
        """Draws the start states of every suite."""
        return self.metaworld.goal_seed
