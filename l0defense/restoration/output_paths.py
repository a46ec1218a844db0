"""The input files of ``restore`` and the paths of their results."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from l0defense.utils.errors import InputError
from l0defense.utils.image_files import select_images, walk_files


def _list_directory_images(directory: Path, output_directory: Path) -> list[Path]:
    """The images below ``directory``, without the results of an earlier run."""
    source, output = directory.resolve(), output_directory.resolve()
    if source == output:
        raise InputError(f"{output_directory} is also an input; choose another output directory")
    paths = list(walk_files(directory))
    if output not in source.parents:
        paths = [path for path in paths if output not in path.resolve().parents]
    return select_images(paths)


def plan_output_stems(inputs: Sequence[str], output_directory: Path) -> dict[Path, Path]:
    """Map each input image to the path of its result without a suffix.

    Directories keep their layout. Names that differ only in their suffix keep it, as in ``a.jpg.png``.
    """
    relative_paths: dict[Path, Path] = {}
    for source in (Path(name).expanduser() for name in inputs):
        if not source.is_dir():
            relative_paths.setdefault(source, Path(source.name))
            continue
        prefix = Path(source.resolve().name if len(inputs) > 1 else "")
        for path in _list_directory_images(source, output_directory):
            relative_paths.setdefault(path, prefix / path.relative_to(source))
    if not relative_paths:
        raise FileNotFoundError(f"no images in {', '.join(inputs)}; give image files, or directories that contain some")
    stems = {path: relative.with_suffix("") for path, relative in relative_paths.items()}
    stem_counts = Counter(str(stem).casefold() for stem in stems.values())
    return {
        path: output_directory / (stem if stem_counts[str(stem).casefold()] == 1 else relative_paths[path])
        for path, stem in stems.items()
    }
