"""Trains a SmolVLM draft on drawn images, and decodes new ones with it and with its untrained self."""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks._measure import default_device
from specdraft.cli import load_config, main
from specdraft.serving.folder import load_draft, save_draft
from specdraft.target.ends import load_ends
from specdraft.target.info import read_info

TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black")
QUESTIONS = ("Describe this image in detail.", "Can you describe this picture?", "Describe the shapes in this image.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--train-images", type=int, default=24)
    parser.add_argument("--eval-images", type=int, default=6)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--epochs", type=int, default=4)


def draw_rows(file: Path, count: int, rng: random.Random) -> list[dict[str, str]]:
    rows = []
    for number in range(count):
        image = Image.new("RGB", (256, 256), "white")
        for left in (64, 192):
            circle, colour = (left, rng.randint(64, 192), rng.randint(30, 60)), rng.choice(COLOURS)
            ImageDraw.Draw(image).regular_polygon(circle, rng.choice((3, 4, 64)), fill=colour)
        rows.append({"image": str(file.with_name(f"{file.stem}-{number}.png")), "prompt": rng.choice(QUESTIONS)})
        image.save(rows[-1]["image"])
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def greedy_replies(rows: list[dict[str, str]], budget: int) -> list[list[int]]:
    """By transformers alone."""
    processor, device = AutoProcessor.from_pretrained(TARGET), default_device()
    model, replies = AutoModelForImageTextToText.from_pretrained(TARGET, dtype=torch.float32).to(device), []
    for row in rows:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(row["image"])], do_image_splitting=False, return_tensors="pt")
        output = model.generate(**inputs.to(device), do_sample=False, max_new_tokens=budget)
        replies.append(output[0, inputs.input_ids.shape[1] :].tolist())
    return replies


def run(options: argparse.Namespace) -> dict[str, Any]:
    rng, budget = random.Random(0), options.max_new_tokens
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        folder = Path(scratch)
        draw_rows(folder / "train.jsonl", options.train_images, rng)
        unseen = draw_rows(folder / "eval.jsonl", options.eval_images, rng)
        keys = [f"target.path={TARGET}", "target.dtype=float32", "data.image_options={do_image_splitting: false}"]
        keys += [f"dump.path={folder}/dump", f"generate.max_new_tokens={budget}", f"eval.max_new_tokens={budget}"]
        main(["generate", *keys, f"data.path={folder}/train.jsonl", f"run.dir={folder}/replies"])
        keys += [f"run.dir={folder}/run", "draft.depth=3", "draft.vocab_size=1024", "train.batch_tokens=256"]
        main(["train", *keys, f"train.epochs={options.epochs}"])

        config = load_config(keys)
        info, ends = read_info(config.target), load_ends(config.target, torch.device("cpu"))
        untrained = load_draft(folder / "run/draft", info, ends)
        untrained.initialize(ends, config.seed)
        save_draft(untrained, folder / "untrained", info)
        keys += [f"eval.prompts={folder}/eval.jsonl", f"eval.compare=[{folder}/untrained]", "eval.timed_prompts=0"]
        main(["eval", *keys])
        result = json.loads((folder / "run/eval.json").read_text())
        ours = [json.loads(line)["token_ids"] for line in (folder / "run/eval_replies.jsonl").read_text().splitlines()]
        lossless = ours == greedy_replies(unseen, budget)
    before = result["compared"][0]["accept_length"]
    return {
        "lossless": {"value": lossless, "goal": True},
        "accept_length": {"value": result["accept_length"], "goal": f"above the untrained draft's {before:.3f}"},
        "rounds": result["drafts"],
    }
