"""The YAML file that repeats a run of `identify`. Its keys are the flags."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

from torchsysid import __version__
from torchsysid.cli.parser import (
    ABOUT_TIME,
    CHANNELS,
    READING,
    SEARCH,
    TESTING,
    as_list,
    flag,
    given,
    parse,
)
from torchsysid.errors import SettingError
from torchsysid.support.files import replacing

CONFIG = "config.yaml"
_PATHS = ("files", "test")
_KEYS = {"files": {}, **CHANNELS, **READING, **TESTING, **SEARCH, "device": {}}


def write_config(arguments: Namespace, path: Path) -> None:
    """Record the settings. Paths are absolute, so that it works from any folder."""
    settings = given(arguments, _KEYS)
    settings |= {
        key: [str(p.absolute()) for p in settings[key]] for key in settings.keys() & _PATHS
    }
    head = f"# torchsysid {__version__}. Repeat this run with: torchsysid identify --config FILE\n"
    with replacing(path) as file:
        file.write((head + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)).encode())


def with_config(arguments: Namespace) -> Namespace:
    """The arguments, with the config's settings for those that were left out."""
    if (path := arguments.config) is None:
        return arguments
    settings = _load(path)
    if unknown := [key for key in settings if key not in _KEYS]:
        raise SettingError(f"{path} has the unknown keys {unknown}. They can be {list(_KEYS)}.")
    if arguments.test_share:  # two ways to say what the test data is, of which the flag wins
        settings = {key: value for key, value in settings.items() if key not in TESTING}
    elif given(arguments, TESTING):
        settings.pop("test_share", None)
    if arguments.time is False:
        settings = {key: value for key, value in settings.items() if key not in ABOUT_TIME}
    words = [word for key, value in settings.items() for word in _words(key, value, path.parent)]
    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    stored = parse(["identify", *sorted(words, key=lambda word: word.startswith("--"))])
    return Namespace(**vars(stored) | flags | {"files": arguments.files or stored.files})


def recordings_in(folder: Path) -> list[Path]:
    """The data files of the run in a folder. There are none if it has no config."""
    if not (folder / CONFIG).is_file():
        return []
    try:
        settings = _load(folder / CONFIG)
    except SettingError, OSError:  # another program's file of that name
        return []
    return [path for key in _PATHS for path in _paths(settings.get(key) or [], folder)]


def _load(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SettingError(f"{path} is not YAML: {error}") from None
    if not isinstance(settings, dict):
        raise SettingError(f"{path} is not a config: it must hold lines like 'outputs: [level]'.")
    return settings


def _paths(value: Any, folder: Path) -> list[Path]:
    values = value if isinstance(value, list) else [value]
    return [(folder / Path(str(item)).expanduser()).absolute() for item in values]


def _words(key: str, value: Any, folder: Path) -> list[str]:
    """A setting as it would be typed, so that it passes the same checks as a flag."""
    if value is None:
        return []
    if key in _PATHS:
        paths = [str(path) for path in _paths(value, folder)]
        return paths if key == "files" else [f"{flag(key)}={path}" for path in paths]
    if key in ("feedthrough", "despike") and isinstance(value, bool):
        return [flag(key if value else f"no_{key}")]
    if isinstance(value, list):
        value = as_list(value)
    return [f"{flag(key)}={json.dumps(value) if isinstance(value, dict) else value}"]
