"""Trains a draft for SmolVLM on pictures that this script draws, then decodes with it and with its untrained self."""

import argparse
import itertools
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from specdraft.cli import main as specdraft

TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
BACKGROUNDS = ("white", "lightgray", "lightblue")
CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
QUESTIONS = ("Describe this image in detail.", "Can you describe this picture?", "Describe the shape and its colors.")


def draw_prompts(folder: Path, train: int, held_out: int) -> None:
    """No combination of shape, colour and background is in both files."""
    rng = random.Random(0)
    scenes = rng.sample(list(itertools.product(CORNERS, COLOURS, BACKGROUNDS)), train + held_out)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for shape, colour, background in scenes:
        name, image = f"images/{colour}-{shape}-on-{background}.png", Image.new("RGB", (128, 128), background)
        circle = rng.randint(48, 80), rng.randint(48, 80), rng.randint(28, 44)
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], fill=colour)
        image.save(folder / name)
        content = [{"type": "image", "image": name}, {"type": "text", "text": rng.choice(QUESTIONS)}]
        lines.append(json.dumps({"messages": [{"role": "user", "content": content}]}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines[:train]))
    (folder / "held_out.jsonl").write_text("".join(lines[train:]))


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def plain_replies(folder: Path, tokens: int) -> list[list[int]]:
    """The target's greedy replies by transformers alone, so that prompts and pixels are checked too."""
    processor = AutoProcessor.from_pretrained(TARGET, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(TARGET, dtype="float32")
    replies = []
    for row in read_lines(folder / "held_out.jsonl"):
        text = processor.apply_chat_template(row["messages"], add_generation_prompt=True)
        image = Image.open(folder / row["messages"][0]["content"][0]["image"])
        inputs = processor(text=text, images=[image], return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)
        replies.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/vlm_demo"))
    parser.add_argument("--images", type=int, default=32, choices=range(1, 81), metavar="1..80", help="to train on")
    parser.add_argument("--held-out", type=int, default=6, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--tokens", type=int, default=48, help="of each reply")
    options = parser.parse_args()
    folder = options.dir
    draw_prompts(folder, options.images, options.held_out)

    def run(command: str, name: str, *keys: str) -> None:
        common = f"target.path={TARGET}", "target.dtype=float32", "data.image_options={do_image_splitting: false}"
        specdraft([command, *common, f"run.dir={folder / name}", *keys])

    dump = f"dump.path={folder / 'dump'}"
    run("generate", "replies", dump, f"data.path={folder / 'train.jsonl'}", f"generate.max_new_tokens={options.tokens}")
    recipe = dump, "draft.vocab_size=2048", "train.batch_tokens=512", "train.held_out_tokens=0"
    run("train", "untrained", *recipe, "train.max_steps=1", "train.lr=1e-20")  # a step too small to move a weight
    run("train", "trained", *recipe, "train.epochs=6")
    prompts = f"eval.prompts={folder / 'held_out.jsonl'}", f"eval.max_new_tokens={options.tokens}"
    untrained = json.dumps([str(folder / "untrained/draft")], ensure_ascii=False)
    run("eval", "trained", *prompts, "eval.mode=live", "eval.timed_prompts=0", f"eval.compare={untrained}")

    result = json.loads((folder / "trained/eval.json").read_text())
    after, before = result["accept_length"], result["compared"][0]["accept_length"]
    replies = sorted(read_lines(folder / "trained/eval_replies.jsonl"), key=lambda reply: reply["row"])
    lossless = [reply["token_ids"] for reply in replies] == plain_replies(folder, options.tokens)
    print(f"\nacceptance length on {len(replies)} unseen images: {after:.2f} trained, {before:.2f} untrained")
    print(f"the replies {'equal' if lossless else 'DIFFER FROM'} the target's own greedy replies")
    sys.exit(0 if lossless and after > before else 1)


if __name__ == "__main__":
    main()
