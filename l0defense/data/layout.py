"""Finding the split directories of an image directory."""

import re
from pathlib import Path

from l0defense.utils.errors import InputError
from l0defense.utils.image_files import contains_images, list_entries, list_subdirectories, log_ignored_paths

# In order of preference within a split. A word may be part of a longer name, as in seg_train or test_set.
_SPLIT_WORDS = (("train", "train(ing)?"), ("test", "test(ing)?"), ("test", "val|valid|validation|eval|evaluation"))


def _match_split_word(name: str) -> int | None:
    """The index in ``_SPLIT_WORDS`` of the word that ``name`` contains."""
    for index, (_, word) in enumerate(_SPLIT_WORDS):
        if re.search(f"(?<![a-z])({word})(set|data|images)?(?![a-z])", name.lower()):
            return index
    return None


def get_split_name(directory: Path) -> str | None:
    """``"train"`` or ``"test"`` if the name of ``directory`` says so."""
    index = _match_split_word(directory.name)
    return None if index is None else _SPLIT_WORDS[index][0]


def _skip_repeated_name(directory: Path) -> Path:
    """Extracting an archive often gives ``train/train/CLASS``."""
    nested = directory / directory.name
    is_repeated = list_entries(directory) == [nested] and nested.is_dir() and list_subdirectories(nested)
    return nested if is_repeated else directory


def find_split_directories(root: Path) -> dict[str, list[Path]]:
    """The candidates for each split, best first. It is empty if the subdirectories of ``root`` are classes."""
    directories = list_subdirectories(root)
    named = [path for path in directories if get_split_name(path)]
    others = [path for path in directories if path not in named and contains_images(path)]
    if len(others) == 1 and not named:
        return find_split_directories(others[0]) if not others[0].is_symlink() else {}
    # Prefer directories that contain classes: the test directory of a competition is often unlabelled.
    named.sort(key=lambda path: (not list_subdirectories(path), _match_split_word(path.name), len(path.name)))
    splits: dict[str, list[Path]] = {}
    for path in named:
        splits.setdefault(str(get_split_name(path)), []).append(path)
    if not any(map(list_subdirectories, named)):  # Classes may be called "train" or "test_tube".
        return splits if len(splits) == 2 and not others else {}
    if others and len(splits) == 1:
        raise InputError(
            f"{named[0]} may be a split or a class, because {others[0]} is not a split; set data.source to the "
            "directory that contains the classes, or rename it if it is a class"
        )
    return splits


def select_split_directory(root: Path, splits: dict[str, list[Path]], split: str) -> Path:
    """The directory that contains the classes of ``split``. Directories that no split uses are logged."""
    if split not in splits:
        raise FileNotFoundError(
            f"{root} has no {split} directory; add one, or set data.source to the directory that contains the classes"
        )
    selected = [candidates[0] for candidates in splits.values()]
    unused = [path for path in list_subdirectories(selected[0].parent) if path not in selected]
    log_ignored_paths(unused, f"the splits are {' and '.join(path.name for path in selected)}")
    return _skip_repeated_name(splits[split][0])


def list_training_classes(splits: dict[str, list[Path]]) -> list[Path]:
    """The class directories of the training split, if there is one."""
    directories = [
        path for root in splits.get("train", [])[:1] for path in list_subdirectories(_skip_repeated_name(root))
    ]
    return [path for path in directories if contains_images(path)]
