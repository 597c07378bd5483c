import os
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, overrides, specdraft

from specdraft.cli import load_config, names_in


def python(code, *arguments, **keys):
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **keys)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("draft.dept=3", "unknown key draft.dept; did you mean draft.depth"),
        ("+nonsense=1", "unknown key nonsense"),
        ("+exp=nope", "exp must be one of"),
        ("+exp=nope.yaml", "no experiment file"),
        ("attention=ring", "attention must be one of flash, flex, sdpa, usp"),
        ("attention.ring=2", "need attention=usp"),
        ("draft.depth=many", "draft.depth: Value 'many'"),
        ("draft.depth=0", "draft.depth must be positive"),
        ("target.aux_layers=[1,", "config: "),
        ("smol", "expected key=value"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(SystemExit, match=message):
        specdraft("train", argument)


@pytest.mark.parametrize("path", ["my data/a,b=c*.jsonl", "données ${HOME}.json", "007", "(1).csv"])
def test_a_path_arrives_as_typed(path):
    config = load_config([f"data.path={path}", f"run.dir={path}"])
    assert config.data.path == config.run.dir == path


@pytest.mark.parametrize("name", names_in("exp"))
def test_overrides_win_over_each_experiment(name):
    config = load_config(["target.path=other", f"+exp={name}", "attention=usp", "attention.ring=2"])
    assert (config.target.path, config.attention.backend, config.attention.ranks) == ("other", "usp", 2)


def test_an_experiment_file_of_ones_own_is_checked(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes(b"\xef\xbb\xbfdraft:\r\n  depth: 3\r\n")
    assert load_config([f"+exp={file}"]).draft.depth == 3
    file.write_text("draft:\n  dept: 3\n")
    with pytest.raises(SystemExit, match="draft.dept"):
        specdraft("train", f"+exp={file}")


def test_help_and_config_errors_do_not_wait_for_torch():
    code = "import sys, specdraft.cli as c; c.main(['--help']); c.load_config(['+exp=smol'])"
    output = python(code + "; print('torch' in sys.modules)")
    assert "draft.depth=7" in output and output.endswith("False\n")


def test_the_draft_and_the_target_need_no_hydra_datasets_or_wandb():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['hydra', 'omegaconf', 'datasets', 'wandb']));"
        "import specdraft.draft.unroll, specdraft.target.live, benchmarks.step; print('imported')"
    )
    assert python(code, cwd=ROOT / "scripts") == "imported\n"


def test_the_wheel_trains_outside_the_checkout(tmp_path, tiny_target):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    keys = overrides(target__path=tiny_target, train__max_steps=2, generate__own_prompts=6, generate__max_new_tokens=8)
    code = "import specdraft.cli as c; c.main(); print(c.CONFIGS)"
    output = python(code, "train", "+exp=smol", *keys, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"})
    assert output.endswith(f"{tmp_path}/site/specdraft/configs\n")
    assert (tmp_path / "runs/smol/draft/model.safetensors").is_file()
