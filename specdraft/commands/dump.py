from pathlib import Path

from specdraft.config import Config
from specdraft.data.samples import load_samples
from specdraft.dumps.foreign import import_dump
from specdraft.dumps.sources import dump_target
from specdraft.errors import require
from specdraft.generation.rewrite import Rewriter
from specdraft.ranks import join_world


def run(config: Config) -> None:
    require(config.dump.path, "set dump.path to the folder to write")
    folder = Path(str(config.dump.path))
    with join_world() as world:
        if config.dump.source:
            import_dump(folder, config, world)
        elif config.generate.own_prompts and not config.data.path:
            Rewriter(config, world).run(folder, config.dump.dtype)
        else:
            dump_target(folder, config.dump.dtype, config, load_samples(config, world), world)
