"""Batches that a PyTorch `DataLoader` or a `collate_fn` makes, in an order that seeds decide.

A batch of a map-style dataset depends only on a seed, its epoch and its number, whichever worker
process makes it. An iterable dataset is replayed from the start of its epoch.
"""

import random
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from runner.dataset._items import as_numpy, members_of, restoring_generators, seed_generators
from runner.dataset._series import examples_hash
from runner.storage import digest

# What a batch is seeded from, such as the run's seed and an epoch.
Seeds = tuple[int | str, ...]


class Examples(list[Any]):
    """A member of a batch that is not collated yet: one value for each example."""


class Loaded(NamedTuple):
    """One batch. `members` has a value for each series, as the `collate_fn` gave it."""

    size: int
    members: dict[str, Any]

    def rows(self, series: str) -> list[Any]:
        """The member's value for each example, or None for each if it has no such axis."""
        member = self.members[series]
        if _length(member) != self.size:
            return [None] * self.size
        return list(member) if isinstance(member, Examples) else list(map(as_numpy, member))

    def fingerprint(self) -> str:
        return examples_hash(as_numpy(each) for each in self.members.values())


class Task(NamedTuple):
    """The indices of one batch of a map-style dataset, and what seeds its random transforms."""

    indices: Any
    seeds: Seeds


@dataclass(frozen=True)
class Loading:
    """How the batches of a user's dataset are made. `source` may be a ready `DataLoader`.

    Attributes:
        whole: The name of a further series, which is the whole batch.
        buffer_size: An iterable dataset is shuffled within so many items.
    """

    source: Any
    series: Sequence[str]
    whole: str | None = None
    collate_fn: Callable[..., Any] | None = None
    sampler: Any = None
    workers: int = 0
    shuffled: bool = False
    buffer_size: int | None = None
    batch_size: int = 32
    drop_last: bool = False

    @property
    def is_ready(self) -> bool:
        return is_loader(self.source)

    @property
    def iterates_itself(self) -> bool:
        """Whether it is a `DataLoader` with an `__iter__` of its own, which may change batches."""
        return self.is_ready and type(self.source).__iter__ is not _torch_data().DataLoader.__iter__

    @cached_property
    def loader(self) -> Any:
        """The user's `DataLoader`, or one with the settings of the INI. It is never iterated."""
        data = _torch_data()
        if self.iterates_itself:
            return data.DataLoader(_iterable(self.source, None), None, collate_fn=_as_it_is)
        if self.is_ready:
            return self.source
        is_indexed = hasattr(self.source, "__getitem__") and hasattr(self.source, "__len__")
        is_indexed &= not isinstance(self.source, data.IterableDataset)
        buffer_size = self.buffer_size if self.shuffled else None
        return data.DataLoader(
            self.source if is_indexed else _iterable(self.source, buffer_size),
            self.batch_size,
            shuffle=is_indexed and self.shuffled and self.sampler is None,
            sampler=self.sampler,
            num_workers=self.workers,
            collate_fn=self.collate_fn or (data.default_collate if self.whole else list),
            drop_last=self.drop_last,
        )

    @property
    def is_indexed(self) -> bool:
        return not isinstance(self.loader.dataset, _torch_data().IterableDataset)

    def for_scoring(self, batch_size: int | None) -> "Loading":
        size = batch_size or self.batch_size
        return replace(self, batch_size=size, shuffled=False, drop_last=False)

    def tasks(self, seeds: Seeds, in_order: bool = False) -> list[Task]:
        """One epoch of a map-style dataset. `in_order` undoes plain shuffling and `drop_last`."""
        loader, data = self.loader, _torch_data()
        batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if in_order and type(batches) is data.BatchSampler:
            sampler = batches.sampler
            is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
            is_shuffle |= type(sampler) is data.DistributedSampler
            sampler = range(len(loader.dataset)) if is_shuffle else sampler
            batches = data.BatchSampler(sampler, batches.batch_size, drop_last=False)
        with restoring_generators():
            seed_generators(seed := _number("sampler", *seeds))
            for each in loader.sampler, batches, getattr(batches, "sampler", None):
                _undistribute(each)
                _begin_epoch(each, seeds, seed)
            return [Task(indices, (*seeds, number)) for number, indices in enumerate(batches)]

    def fetch(self, task: Task) -> Loaded:
        """The batch of a task. This seeds the global generators, and leaves them so."""
        seed_generators(_number(*task.seeds))
        source = self.loader.dataset
        if self.loader.batch_sampler is None:
            return self._loaded(self.loader.collate_fn(source[task.indices]), None)
        if getattr(source, "__getitems__", None):
            return self._collated(source.__getitems__(task.indices))
        return self._collated([source[index] for index in task.indices])

    def fetched(self, tasks: Iterable[Task]) -> Iterator[Loaded]:
        """The batches of these tasks in order, made ahead by the workers if there are any."""
        if not self.loader.num_workers:
            return map(self.fetch, tasks)
        return self._in_workers(_Fetcher(self), sampler=tasks, collate_fn=_as_it_is)

    def streamed(self, seeds: Seeds) -> Iterator[Loaded]:
        """One pass over an iterable dataset. This too seeds the global generators."""
        loader, seed = self.loader, _number("stream", *seeds)
        seed_generators(seed)
        _begin_epoch(loader.dataset, seeds, None)
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        collate = self._collated if loader.batch_size else self._converted
        batches = self._in_workers(loader.dataset, seed, collate_fn=collate, **batching)
        try:
            for number in count():
                seed_generators(_number(*seeds, number))
                if (batch := next(batches, None)) is None:
                    return
                yield batch
        finally:
            batches.close()

    def one_pass(self, seeds: Seeds, in_order: bool = False) -> Iterator[Loaded]:
        """The batches of one epoch, leaving the caller's random numbers as they are."""
        batches = (
            self.fetched(self.tasks(seeds, in_order)) if self.is_indexed else self.streamed(seeds)
        )
        while True:
            with restoring_generators():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def first(self, seeds: Seeds, number: int, in_order: bool = False) -> list[Loaded]:
        """The first batches of an epoch. No worker is started, unless the stream needs them."""
        if not self.is_indexed:
            return list(islice(self.one_pass(seeds), number))
        with restoring_generators():
            return list(map(self.fetch, self.tasks(seeds, in_order)[:number]))

    def first_examples(self, size: int) -> Loaded | None:
        """A batch of this size, whatever the loader's own. None if it cannot be given indices."""
        if not self.is_indexed or self.loader.batch_sampler is None:
            return None
        tasks = self.tasks(("first",), in_order=True)[:size]
        with restoring_generators():
            return self.fetch(Task([x for task in tasks for x in task.indices][:size], ("first",)))

    def _in_workers(self, source: Any, seed: int = 0, **options: Any) -> Any:
        loader, torch = self.loader, import_module("torch")
        if loader.num_workers:
            options |= {
                "worker_init_fn": partial(_start_worker, loader.worker_init_fn),
                "multiprocessing_context": loader.multiprocessing_context,
                "prefetch_factor": loader.prefetch_factor,
                "timeout": loader.timeout,
            }
        options = {"batch_size": None, "generator": torch.Generator().manual_seed(seed), **options}
        batches = iter(_torch_data().DataLoader(source, num_workers=loader.num_workers, **options))
        try:
            yield from batches
        except Exception as error:
            _drop_traceback(error)
            raise
        finally:
            # A traceback may keep the iterator alive, and its workers ignore being terminated.
            getattr(batches, "_shutdown_workers", lambda: None)()

    def _collated(self, items: list[Any]) -> Loaded:
        if self.loader.collate_fn is not list:
            return self._loaded(self.loader.collate_fn(items), len(items))
        rows = (members_of(item, self.series, "an item") for item in items)
        members = map(_stacked, zip(*rows, strict=True))
        return Loaded(len(items), dict(zip(self.series, members, strict=True)))

    def _converted(self, batch: Any) -> Loaded:
        return self._loaded(self.loader.collate_fn(batch), None)

    def _loaded(self, batch: Any, size: int | None) -> Loaded:
        # torch's own collation turns a tuple into a list, even one of a single member.
        is_one_member = isinstance(batch, list) and len(batch) == 1 and hasattr(batch[0], "ndim")
        values = members_of(tuple(batch) if is_one_member else batch, self.series, "a batch")
        lengths = [each for each in map(_length, values) if each is not None]
        # A `collate_fn` may leave items out, and a loader without `batch_size` does not count them.
        size = size if size in lengths or not lengths else lengths[0]
        members = dict(zip(self.series, values, strict=True))
        return Loaded(size or 1, members | ({self.whole: batch} if self.whole else {}))


def is_loader(source: object) -> bool:
    return any(kind.__name__ == "DataLoader" for kind in type(source).__mro__)


def _torch_data() -> Any:
    # Imported on use, since this package must not need torch for reading an INI file.
    return import_module("torch.utils.data")


def _number(*seeds: int | str) -> int:
    return int(digest(*seeds)[:15], 16)


def _undistribute(sampler: Any) -> None:
    """The run shares out each batch itself, so a sampler that did so too would lose examples."""
    if isinstance(sampler, _torch_data().DistributedSampler) and sampler.num_replicas > 1:
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)


def _begin_epoch(drawing: Any, seeds: Seeds, seed: int | None) -> None:
    """Make a sampler's draw depend on the epoch, and not on how often it has drawn before."""
    if hasattr(drawing, "set_epoch"):
        drawing.set_epoch(seeds[-1] if isinstance(seeds[-1], int) else 0)
    if seed is not None and hasattr(getattr(drawing, "generator", None), "manual_seed"):
        drawing.generator.manual_seed(seed)


def _length(member: Any) -> int | None:
    is_sequence = isinstance(member, list | tuple) and not hasattr(member, "_fields")
    axes = getattr(member, "ndim", 0)
    return len(member) if is_sequence or axes else None


def _stacked(values: Sequence[Any]) -> Any:
    """Numbers and arrays of one shape as a tensor. Anything else is left for its field."""
    is_numeric = all(
        isinstance(each, int | float) or hasattr(each, "detach") or _has_numbers(each)
        for each in values
    )
    if is_numeric and len({(type(each), getattr(each, "shape", ())) for each in values}) == 1:
        return _torch_data().default_collate(list(values))
    return Examples(map(as_numpy, values))


def _has_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


@dataclass
class _Fetcher:
    """A map-style dataset whose keys are tasks, and whose items are whole batches."""

    loading: Loading

    def __getitem__(self, task: Task) -> Loaded:
        return self.loading.fetch(task)


def _as_it_is(batch: Any) -> Any:
    return batch


def _drop_traceback(error: Exception) -> None:
    """torch puts a worker's whole traceback in the message. Keep the fault and its last place."""
    pattern = (
        r'Original Traceback.*File "([^"\n]*)", line (\d+)[^\n]*\n(?: [^\n]*\n)*[\w.]+:? ?(.*)'
    )
    if len(error.args) == 1 and (found := re.search(pattern, str(error.args[0]), re.DOTALL)):
        file, line, text = found.groups()
        error.args = (f"{text.strip()} (in a worker, at {file}:{line})",)


def _start_worker(users_function: Callable[[int], None] | None, number: int) -> None:
    # A scheduler or Ctrl-C signals every process. The run must still get its batch, and then save.
    for name in "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2":
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if users_function is not None:
        users_function(number)


def _iterable(source: Iterable[Any], buffer_size: int | None) -> Any:
    """The items as an `IterableDataset`, shuffled within a buffer if it has a size."""
    data = _torch_data()
    if buffer_size is None and isinstance(source, data.IterableDataset):
        return source

    class Shuffled(data.IterableDataset):  # type: ignore[name-defined]
        def set_epoch(self, epoch: int) -> None:
            _begin_epoch(source, (epoch,), None)

        def __iter__(self) -> Iterator[Any]:
            items, draw = iter(source), random.Random(random.getrandbits(64))
            while buffer := list(map(_copied, islice(items, buffer_size or 1))):
                draw.shuffle(buffer)
                yield from buffer

    return Shuffled()


def _copied(item: Any) -> Any:
    """A dataset may fill the same memory again for its next item."""
    if type(item) in (tuple, list):
        return type(item)(map(_copied, item))
    if type(item) is dict:
        return {key: _copied(value) for key, value in item.items()}
    return (
        item.clone()
        if hasattr(item, "clone")
        else item.copy()
        if isinstance(item, np.ndarray)
        else item
    )
