"""The command line: Hydra in, a typed config out. Nothing heavy is imported until the config is known to be good."""

import difflib
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from specdraft.config import Config
from specdraft.errors import UserError, require

COMMANDS = {
    "prepare": "turn conversations into samples; show the masks, the counts and the drops",
    "generate": "have the target answer prompts",
    "dump": "store the target's states in dump.path",
    "train": "train a draft, or resume the run in run.dir",
    "eval": "measure acceptance with real speculative decoding",
    "export": "write a draft or a checkpoint for one engine",
    "parity": "replay a dump through a draft and a reference",
    "verify": "check a dump against its hashes and its target",
    "reference": "record the target's own numbers, to check an engine against",
}
PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package; a checkout holds them beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def names_in(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


def defaults(node: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of the schema, with its default."""
    for key, value in vars(Config() if node is None else node).items():
        if hasattr(value, "__dataclass_fields__"):
            yield from defaults(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def usage() -> str:
    lines = ["usage: specdraft COMMAND [+exp=NAME] key=value ...", "", "commands:"]
    lines += [f"  {name:10} {job}" for name, job in COMMANDS.items()]
    lines += ["", f"+exp={'|'.join(names_in('exp'))}|FILE.yaml", f"attention={'|'.join(names_in('attention'))}"]
    lines += ["", "keys and their defaults (None is unset, or derived from the target and the devices):"]
    return "\n".join(lines + [f"  {key}={value}" for key, value in defaults()])


def load_config(arguments: Sequence[str]) -> Config:
    known = dict(defaults())
    groups: list[str] = []
    files: list[Path] = []
    values: list[tuple[str, str]] = []
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        require(equals, f"expected key=value, not {argument!r}")
        if key == "exp" and value.endswith((".yaml", ".yml")):
            require(Path(value).is_file(), f"no experiment file at {value}")
            files.append(Path(value))
        elif key in ("exp", "attention"):
            require(value in names_in(key), f"{key} must be one of {', '.join(names_in(key))}, not {value!r}")
            groups.append(f"+{key}={value}")
        elif key in known or isinstance(known.get(key.rpartition(".")[0]), dict):
            values.append((key, value))
        else:
            close = difflib.get_close_matches(key, known, n=1)
            raise UserError(f"unknown key {key}" + (f"; did you mean {close[0]}?" if close else ""))
    try:
        with initialize_config_dir(str(CONFIGS), version_base=None):
            chosen = compose("config", groups)
        OmegaConf.set_struct(chosen, False)  # mappings such as data.columns take any key; the schema checks the rest
        tree = OmegaConf.merge(OmegaConf.structured(Config), chosen, *map(OmegaConf.load, files))
        for key, value in values:
            # Paths hold spaces, commas and stars, so a scalar reaches the schema as typed and is converted there.
            if value.startswith(("[", "{")) or value == "null" or key not in known:
                OmegaConf.update(tree, key, OmegaConf.from_dotlist([f"value={value}"]).value, merge=False)
            else:
                OmegaConf.update(tree, key, os.path.expanduser(value).replace("${", r"\${"), merge=False)
        return cast(Config, OmegaConf.to_object(tree))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"{getattr(error, 'full_key', None) or 'config'}: {str(error).splitlines()[0]}") from None


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        print(usage())
        return
    log = logging.getLogger("specdraft")
    log.handlers = [logging.StreamHandler(sys.stdout)]
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    try:
        command = arguments[0]
        require(command in COMMANDS, f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
        config = load_config(arguments[1:])
        importlib.import_module(f"specdraft.commands.{command}").run(config)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
