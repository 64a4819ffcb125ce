"""The wire's encoding: arrays arrive unchanged, and damaged bytes are refused."""

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mtsac.errors import BadMessage
from mtsac.records.experience import Gradients, StepCount, Trajectories, Trajectory, Transitions
from mtsac.records.scores import Outcome
from mtsac.wire import codec
from mtsac.wire.messages import Request

EPISODE = Trajectories.join([Trajectory(0, np.ones((3, 2), "f"), np.ones((2, 1), "f"), np.ones(2, "f"), False)])
BODY = Transitions(
    version=1, ticket=2, step_counts=(StepCount(0, 2),), outcomes=(Outcome(0, 2, 1.0, None),), trajectories=EPISODE
)
FRAMES = codec.encode(Request("start", "worker", 3, None, BODY))

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)


def assert_typed_or_refused(frames):
    try:
        request = codec.decode(frames, Request)
    except BadMessage:
        return
    assert type(request.sequence) is int
    if trajectories := getattr(request.body, "trajectories", None):
        assert all(task >= 0 for task in trajectories.tasks)
        assert trajectories.numbers.dtype.kind in "biuf"


@given(arrays.arrays(st.sampled_from(["f4", "f8", "u1", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)))
@pytest.mark.libraries
def test_arrays_arrive_as_they_were_sent(array):
    array = array.T  # not contiguous
    body = Gradients(version=0, ticket=0, step_counts=(), gradient=array)
    arrived = codec.decode(codec.encode(Request("", "", 0, None, body)), Request).body.gradient
    assert (arrived.dtype, arrived.shape, arrived.tobytes()) == (array.dtype, array.shape, array.tobytes())


@settings(max_examples=200)
@given(st.integers(0, len(FRAMES) - 1), st.integers(0, len(FRAMES[1])), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_bytes_are_refused_or_give_a_typed_message(index, at, cut, extra):
    frames = list(FRAMES)
    frames[index] = frames[index][:at] + extra + frames[index][at + cut :]
    assert_typed_or_refused(frames)


def containers_and_keys(value):
    """Yield each list or dict inside a value, with each of its indices or keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from containers_and_keys(value[key])


@settings(max_examples=200)
@given(st.data(), VALUES)
def test_any_value_in_any_place_is_refused_or_gives_a_typed_message(data, value):
    header = msgpack.unpackb(FRAMES[1])
    found = list(containers_and_keys(header))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    container[key] = value
    assert_typed_or_refused([FRAMES[0], msgpack.packb(header), *FRAMES[2:]])


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        ([b"hello"], "not an mtsac message"),
        ([b"mtsac/1", *FRAMES[1:]], "protocol 1"),
        (FRAMES[:-1], "malformed"),
        ([FRAMES[0], b"\x91" * 5000], "malformed"),
        ([FRAMES[0], bytes(codec.MAX_HEADER_BYTES + 1)], "too large"),
        ([FRAMES[0], FRAMES[1].replace(b"\xa7float32", b"\xa6object"), *FRAMES[2:]], "unsupported array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.libraries
def test_refusals_name_the_cause(frames, words):
    with pytest.raises(BadMessage, match=words):
        codec.decode(frames, Request)
