"""Small models, data and launchers for the tests."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "ran", "far", "away", "from", "home"]


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def byte_tokenizer(template=CHATML, special=("<|im_end|>", "<|im_start|>")):
    """One token a byte, after the special tokens. The first special token ends a reply."""
    vocabulary = {token: i for i, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], pad_token=special[0], chat_template=template
    )


def write_tiny_target(folder, seed=0, **overrides):
    tokenizer = byte_tokenizer()
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=8, num_attention_heads=4)
    sizes |= dict(num_key_value_heads=2, vocab_size=len(tokenizer), initializer_range=0.2)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes | overrides, bos_token_id=1, eos_token_id=0))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms at 1.0 would hide one that is missed or applied twice
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_chats(path, rows, seed=0):
    rng = random.Random(seed)

    def turn(role):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(2, 8)))}

    chats = ([turn(role) for role in ("user", "assistant") * rng.randint(1, 2)] for _ in range(rows))
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def specdraft(command, *arguments, **keys):
    """Run a command in this process. `run__dir=x` stands for `run.dir=x`; bad input raises SystemExit."""
    from specdraft.cli import main

    main([command, *arguments, *overrides(**keys)])


def overrides(**keys):
    return [f"{key.replace('__', '.')}={value}" for key, value in keys.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_line(ranks):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def torchrun(ranks, *arguments, check=True):
    """Run `torchrun ARGUMENTS` on CPU ranks, as in `torchrun(2, "-m", "specdraft", "dump", ...)`."""
    line = [*torchrun_line(ranks), *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result
