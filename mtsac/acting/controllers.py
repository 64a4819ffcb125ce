"""A *controller* is a frozen policy that a run is given: its base policy, or its teacher.

An actor asks each controller once for each decision, and writes the answer into the features. So the answer reaches
replay with the observation, and the learner never has to run the controller.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.episode import Episode
from mtsac.records.spec import PolicySpec
from mtsac.spaces import trees
from mtsac.spaces.features import Floats


class Question(NamedTuple):
    """What a controller is asked about, for some slots whose tasks have the same spaces."""

    slots: NDArray[np.intp]
    tasks: NDArray[Any]
    observations: Any  # a list or a batch
    is_first: NDArray[np.bool_]  # the observation is the first of an episode
    executed: NDArray[Any]  # elsewhere: the flat action that was executed since the slot's last question


Ask = Callable[[Question], NDArray[Any]]  # returns a flat action for each slot
Advice = list[tuple[slice, Floats]]  # for each controller: its columns in the features, and its decisions


class Controller:
    """The base class of controllers."""

    keeps_one_state = False  # it remembers an episode in an object of the user's, so episodes must not overlap

    def open(self, slots: int) -> Ask:
        """Return the function that answers for the slots of one actor."""
        raise NotImplementedError


class Controllers(NamedTuple):
    """A run's controllers. `base` is None also where the caller gives the base's actions."""

    base: Controller | None = None
    teacher: Controller | None = None

    @property
    def keep_one_state(self) -> bool:
        return any(controller and controller.keeps_one_state for controller in self)


NO_CONTROLLERS = Controllers()


class CallableController(Controller):
    """A user's function or object, which maps one observation to one action. A class is instantiated first.

    If the callable has an argument `task`, it gets the task's name. If it has a method `reset`, that is called before
    each episode, and each slot of an actor with several slots gets a copy of the object.
    """

    def __init__(self, name: str, spec: PolicySpec, role: str) -> None:
        self._spec, self._label = spec, f"the {role} '{name}'"
        found = plugins.resolve("controller", name)
        with plugins.blamed(f"cannot make {self._label}"):
            self._callable = found() if isinstance(found, type) else found
        if not callable(self._callable):
            raise InputError(f"{self._label} must be callable with an observation, and is a {type(found).__name__}.")
        self.keeps_one_state = callable(getattr(self._callable, "reset", None))
        self._takes_task = _has_argument(self._callable, "task")
        self._user: Callable[[], object] = lambda: None  # the `ask` whose episode the object itself is in

    def open(self, slots: int) -> Ask:
        uses_copies = self.keeps_one_state and slots > 1
        callables = [self._copy() if uses_copies else self._callable for _ in range(slots)]

        def ask(question: Question) -> NDArray[Any]:
            if self.keeps_one_state and not uses_copies:
                self._claim(ask, bool(question.is_first[0]))
            task = int(question.tasks[0])
            observations = self._spec.reader(task).as_the_task_gave(question.observations, len(question.slots))
            rows = zip(question.slots, question.tasks, observations, question.is_first, strict=True)
            return np.array([self._call(callables[slot], *row) for slot, *row in rows])

        return ask

    def _call(self, function: Any, task: int, observation: Any, is_first: bool) -> NDArray[Any]:
        if is_first and self.keeps_one_state:
            function.reset()
        action = function(observation, task=self._spec.task_names[task]) if self._takes_task else function(observation)
        try:
            return self._spec.action_format(task).tree.checked(action)
        except ValueError as error:
            raise ValueError(f"{self._label} has returned no action of the task: {error}") from None

    def _claim(self, user: object, is_first: bool) -> None:
        if is_first:
            self._user = weakref.ref(user)
        elif self._user() is not user:
            raise ValueError(
                f"{self._label} has a reset(), and another episode has begun with it since this one did. "
                "Play one episode at a time, or use `policy.batch`"
            )

    def _copy(self) -> Any:
        with plugins.blamed(f"{self._label} has a reset(), so each sub-environment needs a copy, and copying fails"):
            duplicate = copy.deepcopy(self._callable)
        if duplicate is self._callable:
            raise InputError(f"{self._label} has a reset(), so each sub-environment needs a copy. Make it a class.")
        return duplicate


def _has_argument(function: Any, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # it is not written in Python
        return False


def advice_over(episode: Episode, spec: PolicySpec, controllers: Controllers) -> Advice:
    """Return the controllers' decisions at each decision of a whole episode, whose actions are flat.

    The base is not asked if the episode says what it chose.
    """
    task, repeat = spec.task_names.index(episode.task), spec.acting.action_repeat
    action_format, advice = spec.action_format(task), Advice()

    def ask_at_each_decision(controller: Controller) -> NDArray[Any]:
        ask, answers = controller.open(1), []
        for step in range(0, len(episode), repeat):
            observation = trees.take_rows(episode.observations, [step])
            executed = np.asarray(episode.actions[max(step - 1, 0)])[None]
            with plugins.blamed(f"a base or a teacher fails on an episode of task '{episode.task}'"):
                answers.append(
                    ask(Question(np.zeros(1, int), np.full(1, task), observation, np.full(1, not step), executed))
                )
        return np.concatenate(answers)

    if spec.base:
        if episode.base_actions is not None:
            actions = episode.base_actions[::repeat]
        elif controllers.base:
            actions = ask_at_each_decision(controllers.base)
        else:
            raise InputError(
                f"'policy.base' is given, and an episode of task '{episode.task}' does not say what the base chose. "
                "Give its file a column 'base_actions', or set `base_actions` in a `map`."
            )
        advice.append((spec.layout.base, action_format.to_decisions(actions)))
    if spec.teacher:
        assert controllers.teacher
        advice.append((spec.layout.teacher, action_format.to_decisions(ask_at_each_decision(controllers.teacher))))
    return advice
