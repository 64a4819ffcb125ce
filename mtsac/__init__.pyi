# The public names of mtsac. Type checkers and editors read this file, and so does `lazy_loader` at run time.
# `lazy_loader` needs relative imports, and `X as X` tells a type checker that X is exported.
from .acting.policy import Policy as Policy
from .agents.agent import Agent as Agent
from .agents.agent import Trained as Trained
from .agents.gradient_rules import GradientRule as GradientRule
from .agents.optimizers import Optimizer as Optimizer
from .agents.sac import SAC as SAC
from .agents.sac import Objective as Objective
from .agents.td3 import TD3 as TD3
from .config.loading import load_config as load_config
from .config.settling import make_task as make_task
from .datasets.readers import read_episodes as read_episodes
from .envs.suite import Suite as Suite
from .errors import InputError as InputError
from .errors import Interrupted as Interrupted
from .errors import MtsacError as MtsacError
from .errors import RunError as RunError
from .extensions.logged_values import log as log
from .learning import learn as learn
from .policy_files import load_policy as load_policy
from .records.episode import Episode as Episode
from .replay.samplers import Sampler as Sampler
from .service.start import Result as Result
from .service.start import run as run
from .settings.schema import Config as Config
from .store.sink import Sink as Sink

__version__: str
