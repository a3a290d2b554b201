"""Seeded damage to bytes and to JSON, and a judge of how a reader takes it."""

import contextlib
import copy
import math
import os
import random
import re
import resource
import signal
import traceback
from collections import Counter
from pathlib import Path

from expertd.config.groups import ModelConfig
from expertd.models.locate import open_source
from expertd.planner.requirements import requirements_of
from expertd.runtime.errors import ExpertdError
from tests.support import ggufs
from tests.support.engines import Parts

SCALE = int(os.environ.get("FUZZ_SCALE", 1))  # multiplies every number of cases
SEED = os.environ.get("FUZZ_SEED", "0")
MAX_BYTES, MAX_CPU_SECONDS = 200 << 20, 20
ABSENT = object()
NUMBERS = [0, -1, 1, 3, 0.5, -0.5, 2.0, 1e9, 1000, 60_000, 10**7, 10**9, 2**63, 10**400, math.nan, math.inf]
OTHERS = [None, True, False, "", "x", "two\nlines\0", "x" * 5000, "8", [], [None], [1, 2], [[1]], ["x"], {}]
VALUES = [ABSENT, *NUMBERS, *OTHERS, {"a": 1}, {"__float__": "x"}]
_EXTREMES = [b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\xff\xff\xff\x03", b"\0\0\0\1", b"\0\0\x10\0"]


class Hang(BaseException):
    pass


def _hang(*_):
    raise Hang


@contextlib.contextmanager
def bounded():
    """The limit on time counts this process's own, so that a busy host does not matter."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGVTALRM, _hang)
    resource.setrlimit(resource.RLIMIT_DATA, (used + MAX_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGVTALRM, handler)


def refusal(read):
    """The reason that `read` gives, or None if it succeeds. Any other end is raised."""
    try:
        with bounded():
            read()
    except ExpertdError as error:
        cause, reason = error, str(error)
        while cause := cause.__cause__ or cause.__context__:
            assert not isinstance(cause, MemoryError) and "allocate memory" not in str(cause), "no memory"
        assert reason.isprintable() and len(reason) < 1000 and not reason.endswith((" ", ":")), reason[:300]
        return reason
    return None


class Trial:
    """Runs cases, and on leaving fails with all that were not read or refused in one line."""

    def __init__(self, name):
        self.name, self.random = name, random.Random(f"{SEED} {name}")
        self.counts, self.faults = Counter(), []

    def sample(self, cases, count):
        return self.random.sample(cases, min(count * SCALE, len(cases)))

    def run(self, label, read, *, naming=None):
        """`naming` is a pattern that a reason must have."""
        try:
            reason = refusal(read)
            assert not (reason and naming) or re.search(naming, reason), f"no field is named: {reason}"
        except (Exception, Hang) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.faults.append(f"{label}: {error!r:.300} at {Path(place.filename).name}:{place.lineno}")
            self.counts["faults"] += 1
        else:
            self.counts["refused" if reason else "read"] += 1

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        print(f"\nfuzzed {self.name}: {dict(self.counts)}")
        assert kind or (self.counts and not self.faults), "\n".join(self.faults)


def with_bytes_changed(rng, content, end=None):
    """A few bits, bytes or words before `end` are changed, dropped or repeated, or the rest is cut off."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(min(end or len(content), len(content)))
        match rng.choices(["bit", "byte", "word", "drop", "repeat", "cut"], [8, 8, 5, 1, 1, 1])[0]:
            case "bit":
                content[at] ^= 1 << rng.randrange(8)
            case "byte":
                content[at] = rng.randrange(256)
            case "word":
                word = rng.choice(_EXTREMES)
                content[at : at + len(word)] = word
            case "drop":
                del content[at + 1 : at + rng.randrange(2, 9)]
            case "repeat":
                content[at:at] = content[at : at + rng.randrange(1, 9)]
            case "cut":
                del content[at + 1 :]
    return bytes(content)


def places_in(content):
    """The keys that lead to each value. A list's first item stands for all."""
    items = enumerate(content[:1]) if isinstance(content, list) else ()
    for key, value in content.items() if isinstance(content, dict) else items:
        yield (key,)
        yield from ((key, *rest) for rest in places_in(value))


def changes_of(content, values=VALUES):
    return [(place, value) for place in places_in(content) for value in values]


def with_value(content, place, value):
    key, *rest = place
    changed = copy.copy(content)
    if value is ABSENT and not rest:
        del changed[key]
    else:
        changed[key] = with_value(content[key], rest, value) if rest else value
    return changed


def label_of(place, value):
    return f"{'.'.join(map(str, place))}={'absent' if value is ABSENT else repr(value):.30}"


def plan(path, *, has_weights=True, backend="auto"):
    """Reads what a dry run reads."""
    source = open_source(path, ModelConfig(model=str(path), backend=backend), has_weights=has_weights)
    assert requirements_of(source, 512).experts.count and source.precision
    assert all(type(token) is int and token >= 0 for token in source.end_tokens)
    return source


def compute(path):
    parts = Parts(path)
    with contextlib.closing(parts.membership):
        parts.logits([3, 4, 5][: parts.spec.context])


def fuzz_gguf_metadata(trial, path, sound, count):
    def read():
        if plan(path).spec != spec:
            compute(path)

    metadata, tensors = sound
    spec = plan(ggufs.write(path, metadata, tensors)).spec
    compute(path)
    numbers = [0, 1, 3, 1000, 60_000, 10**7, 2**32 - 1, 0.0, 0.5, -1.0, 2.0, 1e9, 3e38, math.nan, math.inf]
    values = [ABSENT, *numbers, True, "", "x", "a\nb", "x" * 5000, [1, 2], [0.5], ["x"], [[1]], [-1]]
    keys = [key for key in metadata if not key.startswith("general.") or key.endswith(("type", "alignment"))]
    for key, value in trial.sample([(key, value) for key in keys for value in values], count):
        ggufs.write(path, with_value(metadata, [key], value), tensors)
        trial.run(label_of([key], value), read)
