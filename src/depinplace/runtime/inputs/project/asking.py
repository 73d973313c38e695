"""Tries the arguments and inputs that the project itself gives to the entry."""

import inspect
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from depinplace.runtime.inputs.guess.budget import Budget
from depinplace.runtime.inputs.guess.parameters import Parameters
from depinplace.runtime.inputs.guess.search import ArgumentSearch
from depinplace.runtime.inputs.guess.trial import FarEnough, TrialResult, Trials
from depinplace.runtime.inputs.project.files import ProjectFile, ProjectFiles
from depinplace.runtime.inputs.project.networks import Network, networks_using
from depinplace.runtime.inputs.project.own_calls import own_calls
from depinplace.runtime.inputs.project.recording import PartRecorder
from depinplace.runtime.inputs.recipe import Recipe, SpecError
from depinplace.runtime.inputs.signatures import is_module_class, required
from depinplace.runtime.python.patches import wrapped

_ATTEMPTS = 2000
_FOR_A_SEARCH = 300  # of the inputs of a network, or of the entry once its arguments are known
_CALLS_TO_READ = 20
_CALLS_TO_TRY = 2
_MOST_SAMPLES = 6
_MOST_WITHOUT_INPUTS = 3  # networks that build the entry, but cannot be run as far as its call


@dataclass(frozen=True)
class _Sample:
    """What the project gave the entry in one place."""

    init: str
    inputs: tuple[str, ...] | None
    source: str


def ask_project(
    entry: Any,
    namespace: dict[str, Any],
    init: str | None,
    inputs: Sequence[str],
    *,
    training: bool | None,
    roots: Sequence[str],
    with_stand_ins: bool,
) -> Recipe | None:
    """The first that runs. `init` and `inputs`, where given, are kept."""
    if not (is_module_class(entry) or inspect.isfunction(entry)):
        return None
    if "<locals>" in entry.__qualname__:  # the project cannot name it
        return None
    asker = _Asker(entry, namespace, training, ProjectFiles(entry, namespace, roots))
    with wrapped(socket, "getaddrinfo", _refuse_download):
        for sample in islice(asker.samples(), _MOST_SAMPLES):
            recipe = asker.recipe_from(sample, init, tuple(inputs))
            if recipe and (with_stand_ins or not recipe.has_stand_ins(besides=(init or "", *inputs))):
                return recipe
    return None


def _refuse_download(original: Any, *args: Any, **kwargs: Any) -> None:
    raise PermissionError("a network that was built only to ask it for arguments downloads nothing")


class _Asker:
    def __init__(
        self, entry: Any, namespace: dict[str, Any], training: bool | None, files: ProjectFiles
    ) -> None:
        self._entry, self._namespace, self._training, self._files = entry, namespace, training, files
        self._budget = Budget(_ATTEMPTS)

    def samples(self) -> Iterator[_Sample]:
        seen = set()
        for sample in chain(self._from_networks(), self._from_own_calls()):
            if (sample.init, sample.inputs) not in seen:
                seen.add((sample.init, sample.inputs))
                yield sample

    def recipe_from(self, sample: _Sample, init: str | None, inputs: tuple[str, ...]) -> Recipe | None:
        taken = []
        if init is None:
            init = sample.init
            taken.append("constructor arguments")
        # Its own budget, as a sample that was dear to get still has to be tried.
        trials = Trials(self._entry, self._namespace, self._training, Budget(_ATTEMPTS))
        with suppress(SpecError):
            model = trials.construct(init, guessed=True)
            if isinstance(model, TrialResult):
                return None
            if sample.inputs and not inputs and trials.call(model, sample.inputs).is_sound:
                return Recipe(init, sample.inputs, _origin([*taken, "inputs"], sample), is_from_project=True)
            if taken:
                attempt = ArgumentSearch(trials, init, inputs).run(trials.budget.spent + _FOR_A_SEARCH)
                if attempt.ran:
                    return replace(attempt.recipe, origin=_origin(taken, sample), is_from_project=True)
        return None

    def _from_own_calls(self) -> Iterator[_Sample]:
        for init, place in self._own_inits(self._entry.__name__, self._entry):
            yield _Sample(init, None, f"the call at {place}")

    def _own_inits(self, name: str, target: Any) -> Iterator[tuple[str, str]]:
        """Each with its place. Arguments that the call leaves open get their first guess."""
        parameters = Parameters(target, self._namespace)
        calls = list(islice(own_calls(name, target, self._files), _CALLS_TO_READ))
        calls.sort(key=lambda call: len(call.arguments), reverse=True)
        for call in calls[:_CALLS_TO_TRY]:
            candidate = parameters.without_downloads(parameters.first().with_init(call.arguments))
            yield candidate.init_text(), f"{_shown(call.file)}:{call.line}"

    def _from_networks(self) -> Iterator[_Sample]:
        if not is_module_class(self._entry):
            return
        without_inputs = 0
        for network in networks_using(self._entry.__name__, self._files):
            for init in self._inits_of(network):
                if self._budget.is_spent or without_inputs == _MOST_WITHOUT_INPUTS:
                    return
                if sample := self._record(network, init):
                    without_inputs += sample.inputs is None
                    yield sample

    def _inits_of(self, network: Network) -> Iterator[str | None]:
        """What the project passes to it, and then None for a guess."""
        if required(network.build):
            for init, _ in self._own_inits(network.name, network.build):
                yield init
        yield None

    def _record(self, network: Network, init: str | None) -> _Sample | None:
        """Builds the network, with guessed arguments if `init` is None, and calls it as far as the entry."""
        trials = Trials(network.build, self._namespace, self._training, self._budget.part(2 / 3))
        used = init or Parameters(network.build, self._namespace).first().init_text()
        if self._lacks_entry(trials, used):
            return None
        recorder = PartRecorder(self._entry, self._namespace)
        with suppress(SpecError, FarEnough), recorder.recording():
            if init is None and required(network.build):
                attempt = ArgumentSearch(trials, None, ()).run(_FOR_A_SEARCH, polish=False)
                if attempt.ran:
                    used = attempt.recipe.init
            elif not isinstance(trials.construct(used, guessed=True), TrialResult):
                ArgumentSearch(trials, used, ()).run(trials.budget.spent + _FOR_A_SEARCH, polish=False)
        if not recorder.inits:
            return None
        spelled, inputs = recorder.call or (next(iter(recorder.inits.values())), None)
        if spelled is None:
            part = self._files.reference(self._files.home, self._entry.__name__)
            arguments = [part, self._files.reference(network.file, network.name), used]
            spelled = f"**arguments_of({', '.join(filter(None, arguments))})"
        return _Sample(spelled, inputs, f"{network.name}({used}) in {_shown(network.file)}")

    def _lacks_entry(self, trials: Trials, init: str) -> bool:
        """Most networks that mention the class do not build it. That shows without their weights."""
        recorder = PartRecorder(self._entry, self._namespace)
        try:
            with recorder.recording():
                return trials.builds_without_weights(init) and not recorder.inits
        except FarEnough:  # its constructor has called the entry
            return False
        except SpecError:
            return True


def _origin(taken: list[str], sample: _Sample) -> str:
    return f"its {' and '.join(taken)} come from {sample.source}"


def _shown(file: ProjectFile) -> str:
    if file.path.is_relative_to(os.getcwd()):
        return file.path.relative_to(os.getcwd()).as_posix()
    return file.module_name or file.path.name
