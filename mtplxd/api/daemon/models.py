"""The daemon's models: the default, and those that a request may choose instead."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from mtplxd.chat.processor import ChatProcessor
from mtplxd.chat.prompt.capabilities import offered_by_source
from mtplxd.checkpoints import hub
from mtplxd.engine.engine import Engine
from mtplxd.errors import ModelError, UnrunnableError
from mtplxd.loader import library
from mtplxd.loader.inspection import estimate_context, has_vision, task_of, template_source
from mtplxd.models.backend import default_model
from mtplxd.schema.controls import DraftControl
from mtplxd.schema.model import Capability
from mtplxd.schema.stats import Status
from mtplxd.settings import Settings
from mtplxd.settings.values import HUB_ID
from mtplxd.telemetry import Telemetry

# The wait for an engine that is loading, which may be downloading and has nothing to save.
_LOADING_STOP_SECONDS = 0.2
_RETIRE_SECONDS = 60.0
_LONGEST_ID = 255


class ServedModel:
    """One model's engine, chat processor and telemetry. Used only on the event loop."""

    def __init__(self, name: str, engine: Engine, telemetry: Telemetry) -> None:
        self.engine = engine
        self.telemetry = telemetry
        self.chat: ChatProcessor | None = None  # set at the first load, and kept after an unload
        self.users = 0  # the requests that have chosen it
        self.was_chosen = False
        self.name = name  # as it was given
        self._opening = asyncio.Lock()
        self._estimate = 0  # of its context, until it has loaded

    @property
    def id(self) -> str:
        return self.engine.info.id if self.chat else self.name

    @property
    def status(self) -> Status:
        engine = self.engine
        if engine.status != "failed" and engine.stuck():
            return "stuck"
        is_opening = engine.is_loading or self._opening.locked() or engine.status == "ready"
        return "loading" if is_opening and not self.chat else engine.status

    async def open(self) -> ChatProcessor:
        """Make the chat processor, once the engine has loaded the model."""
        async with self._opening:
            model, file = self.engine.lifecycle, self.engine.settings.chat_template
            self.chat = self.chat or await asyncio.to_thread(ChatProcessor, model, file)
        return self.chat

    async def context_length(self) -> int:
        """Raises UnrunnableError for a model that could not be loaded as its files stand."""
        if self.chat:
            return self.engine.info.context_length
        if not self._estimate or self.engine.lifecycle.failure:
            try:
                self._estimate = await asyncio.to_thread(estimate_context, self.engine.settings)
            except Exception as error:
                raise UnrunnableError(str(error)) from error
        return self._estimate

    async def capabilities(self) -> list[Capability]:
        return await asyncio.to_thread(self._capabilities)

    def _capabilities(self) -> list[Capability]:
        settings = self.engine.settings
        task = self.engine.info.task if self.chat else task_of(settings)
        if task != "generate":
            return [task]
        if self.chat:
            offered = self.chat.template.capabilities.offered() if self.chat.template else []
            sees = self.engine.info.why_no_vision is None
        else:
            offered, sees = offered_by_source(template_source(settings)), has_vision(settings)
        return [*offered, "vision"] if offered and sees else offered

    def draft_control(self) -> DraftControl:
        """The depths that can be chosen, once the model has loaded."""
        depths, controller = self.engine.info.depths, self.engine.controller
        fixed = self.engine.settings.draft_block_size
        # With no drafter the depth is not clamped, as it still bounds n-gram drafts.
        if fixed and depths.maximum:
            fixed = min(fixed, depths.maximum)
        return DraftControl(
            minimum=depths.minimum,
            maximum=depths.maximum,
            default=controller.start_depth,
            value=fixed,
            source=controller.source,
            value_labels=[f"D{d}" for d in range(max(1, depths.minimum), depths.maximum + 1)],
        )


class ModelRegistry:
    """The models that requests may name. Used only on the event loop."""

    def __init__(
        self, settings: Settings, engine: Engine, telemetry: Telemetry, *, on_ranks: bool
    ) -> None:
        name = settings.model or default_model()
        self.default = ServedModel(name, engine, telemetry)
        self._settings = settings
        self._configured = _identity(name)  # the model that `head` and `chat_template` are for
        self._models = {self.default: self._configured}  # with their identities, oldest first
        self._listed = {name: self._find_or_add(name) for name in settings.listed_models}
        self._allows_downloaded = settings.allows_downloaded and not on_ranks
        self._downloaded: dict[str, ServedModel] = {}  # those that were asked for, or about
        self._retiring: set[Engine] = set()

    def __iter__(self) -> Iterator[ServedModel]:
        """The default, the listed ones, and any others that a request or `use` has chosen."""
        return iter(dict.fromkeys([*self.listed(), *(m for m in self._models if m.was_chosen)]))

    def listed(self) -> list[ServedModel]:
        """The default, and those that `models` names."""
        return list(dict.fromkeys([self.default, *self._listed.values()]))

    async def allowed(self) -> list[ServedModel]:
        """The listed ones, and the downloads as they are now."""
        if not self._allows_downloaded:
            return self.listed()
        in_use = [model.id for model in self]
        found = await asyncio.to_thread(library.downloaded, self._settings, in_use)
        return list(dict.fromkeys([*self.listed(), *(self._download(each.id) for each in found)]))

    def choose(self, name: object) -> ServedModel:
        """The model for a request, whose name is only ever compared with known ones.

        Raises UnrunnableError if the name is that of a model that the request may not have.
        """
        if not (name and isinstance(name, str)):
            return self.default
        listed = {n: m for m in self.listed() for n in (m.name, m.id)} | self._listed
        if matches := _matching(name, listed, whole=True):
            return listed[matches[0]]
        repository, revision = hub.split_revision(name)
        cached = hub.cached_repositories()
        pin = "" if revision in (None, "main") else f"@{revision}"
        if not (matches := [each + pin for each in _matching(repository, cached, whole=True)]):
            matches = _matching(name, listed) or [n + pin for n in _matching(repository, cached)]
        if len({listed.get(each, each) for each in matches}) > 1:
            raise UnrunnableError(f"That name could mean {' or '.join(matches)}. Give one of them.")
        if matches and matches[0] in listed:
            return listed[matches[0]]
        if not matches and "/" not in name:
            return self.default
        return self._choose_download(matches[0] if matches else name, is_cached=bool(matches))

    def _choose_download(self, name: str, *, is_cached: bool) -> ServedModel:
        if len(name) > _LONGEST_ID or not HUB_ID.fullmatch(name):
            raise UnrunnableError(
                "There is no such model. /v1/models lists them. A folder is served only if it is "
                "in the setting `models`, and under the name that it has there."
            )
        if not self._allows_downloaded:
            pull = "" if is_cached else f" Run `mtplxd models pull {name}` too."
            raise UnrunnableError(
                f"This daemon does not serve {name}. Add it to the setting `models`, or set that "
                f"to auto, and restart the daemon.{pull}"
            )
        try:
            if not is_cached:
                raise hub.NotDownloadedError(name)
            if name not in self._downloaded:
                hub.locate(name, download=False)
        except ModelError as error:
            raise UnrunnableError(str(error)) from error
        return self._download(name)

    def _download(self, name: str) -> ServedModel:
        if name not in self._downloaded:
            self._downloaded[name] = self._find_or_add(name)
        return self._downloaded[name]

    def find_any(self, name: str) -> ServedModel:
        """Any model, listed or not. An unlisted one is dropped unless `using` holds it."""
        return self._listed.get(name) or self._find_or_add(name)

    def up_to_date(self, model: ServedModel) -> ServedModel:
        """The model itself, or else one for the files that have taken the place of its own."""
        identity = self._models.get(model) or _identity(model.id)
        same = (each for each, other in self._models.items() if other == identity)
        current = (each for each in same if not each.engine.lifecycle.is_outdated())
        return next(current, None) or self._add(model.id, identity)

    def replace(self, old: ServedModel, new: ServedModel) -> None:
        self.default = new if self.default is old else self.default
        for names in (self._listed, self._downloaded):
            names |= {name: new for name, each in names.items() if each is old}

    def make_default(self, model: ServedModel) -> None:
        """The default before it unloads, unless it is listed."""
        self._downloaded = {n: m for n, m in self._downloaded.items() if m is not self.default}
        self.default = model

    @contextmanager
    def using(self, model: ServedModel) -> Iterator[ServedModel]:
        """Keep a model that stops being the default, for as long as the block lasts."""
        model.users += 1
        model.was_chosen = True
        try:
            yield model
        finally:
            model.users -= 1
            self._retire_unused()

    def update(self, settings: Settings) -> None:
        self._settings = settings
        for model, identity in self._models.items():
            model.engine.update(self._settings_for(identity, model.engine.settings.model))

    def stop(self, timeout: float) -> bool:
        """Stop every engine. Returns whether all ended in time."""
        engines = [*self._retiring, *(model.engine for model in self)]
        for engine in engines:
            engine.begin_stopping()
        deadline, ended = monotonic() + timeout, []
        for engine in engines:
            seconds = _LOADING_STOP_SECONDS if engine.is_loading else deadline - monotonic()
            ended.append(engine.stop(seconds))
        return all(ended)

    def _find_or_add(self, name: str) -> ServedModel:
        identity = _identity(name)
        found = (model for model, each in self._models.items() if each == identity)
        return next(found, None) or self._add(name, identity)

    def _add(self, name: str, identity: str) -> ServedModel:
        telemetry = Telemetry()
        engine = self.default.engine.sibling(self._settings_for(identity, name), telemetry)
        model = ServedModel(name, engine, telemetry)
        self._models[model] = identity
        return model

    def _settings_for(self, identity: str, name: str | None) -> Settings:
        if identity == self._configured or name is None:
            return self._settings
        return self._settings.for_another_model(name)

    def _retire_unused(self) -> None:
        kept = [*self.listed(), *self._downloaded.values()]
        for model in list(self._models):
            if not model.users and model not in kept:
                del self._models[model]
                self._retire(model.engine)

    def _retire(self, engine: Engine) -> None:
        self._retiring.add(engine)
        stopped = asyncio.get_running_loop().run_in_executor(None, engine.retire, _RETIRE_SECONDS)
        stopped.add_done_callback(lambda _: self._retiring.discard(engine))


def _matching(name: str, names: Iterable[str], *, whole: bool = False) -> list[str]:
    """The names that are `name` in any letter case: as a whole, or else after their last `/`."""
    wanted = name.lower()
    found = [n for n in names if (n if whole else n.rpartition("/")[2]).lower() == wanted]
    return [name] if name in found else sorted(found)


def _identity(name: str) -> str:
    """A key that is the same for every path to one folder."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (Path raises on some names)
    return os.path.realpath(folder) if os.path.isdir(folder) else name  # noqa: PTH112
