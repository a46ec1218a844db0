"""The batch runner: it shards batches across processes, seeds them, caches their work and shows progress."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import metadata

from torch import Tensor

from l0defense import __version__
from l0defense.evaluation.cache import CacheEntry, compute_model_hash
from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.utils.distributed import all_gather, get_rank_and_world_size
from l0defense.utils.files import PathLike
from l0defense.utils.hashing import compute_hash
from l0defense.utils.progress import create_progress_bar
from l0defense.utils.rng import seed_rng

HASH_PROBE_COUNT = 4


def get_versions() -> dict[str, str]:
    return {"l0defense": __version__, **{library: metadata.version(library) for library in ("torch", "foolbox")}}


@dataclass(frozen=True)
class Batch:
    """One batch on the model's device. Seeds depend on its index, so resuming and sharding change no result."""

    images: Tensor
    labels: Tensor
    rows: slice
    seed: tuple[int, int]
    journal: PathLike | None
    cache_key: str
    report_progress: Callable[[str, float], None]

    def seed_rng(self, *key: object) -> AbstractContextManager[None]:
        return seed_rng(self.images.device, self.seed, *key)

    def get_cache_entry(self, *key: object) -> CacheEntry:
        return CacheEntry(self.journal, self.images.device, self.cache_key, *key)

    @contextmanager
    def track_progress(self, description: str, work: float) -> Iterator[None]:
        self.report_progress(description, 0)
        yield
        self.report_progress(description, work)


@dataclass(frozen=True)
class BatchRunner:
    """Applies a function to every batch of ``inputs``. In a process group, every process gets all results."""

    inputs: EvaluationInputs
    name: str
    seed: int
    journal: PathLike | None
    progress: bool

    def run[T](self, process_batch: Callable[[Batch], T], work_per_batch: float, *cache_key: object) -> list[T]:
        """``process_batch`` returns CPU data. ``cache_key`` is whatever it depends on besides the model and batch."""
        inputs, (rank, world_size), run_key = self.inputs, get_rank_and_world_size(), ""
        if self.journal is not None:
            with seed_rng(inputs.device, "model hash"):
                probe = inputs.load_images(slice(min(HASH_PROBE_COUNT, inputs.batch_size)))
                model_hash = compute_model_hash(inputs.model, probe, inputs.bounds)
            run_key = compute_hash(model_hash, inputs.bounds, get_versions(), *cache_key)
        indices, results = range(rank, len(inputs.slices), world_size), {}
        with create_progress_bar(self.progress) as bar:
            task = bar.add_task(self.name, total=len(indices) * work_per_batch)

            def report_progress(description: str, work: float) -> None:
                bar.update(task, advance=work, description=f"{self.name}, {description}")

            for index in indices:
                rows, seed = inputs.slices[index], (self.seed, index)
                images, labels = inputs.load_images(rows), inputs.labels[rows].to(inputs.device)
                batch_key = run_key and compute_hash(run_key, seed, images, labels)
                # As many small tensors, the results would fragment the heap, which then grows with each batch.
                results[index] = pickle.dumps(
                    process_batch(Batch(images, labels, rows, seed, self.journal, batch_key, report_progress))
                )
                if not bar.console.is_terminal:
                    bar.console.print(f"{self.name}: batch {len(results)} of {len(indices)} done")
        shards = all_gather(results)
        return [pickle.loads(shards[index % world_size][index]) for index in range(len(inputs.slices))]
