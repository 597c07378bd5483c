"""Rows of any known shape to OpenAI-style messages."""

import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specdraft.data.formats import JSON, BrokenRow

Message = dict[str, Any]
MAX_MESSAGES = 4096
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "data"),
    "turns": ("turns",),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "question", "prompt", "query", "problem", "user", "input"),
    "input": ("input", "context"),
    "reply": ("output", "response", "completion", "reply", "assistant", "solution", "answer"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "input_ids": ("input_ids",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask", "labels"),
}
SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
ROLES = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings}
PART_TYPES = ("text", "input_text", "output_text", "image", "image_url", "input_image")
KEPT = ("name", "tool_call_id", "token_ids", "finish_reason", "weight")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # an image part holds an absolute path, a data: URL or an http(s) URL
    tools: list[dict[str, Any]] | None = None
    origin: str = ""  # file:line
    extra: dict[str, Any] = field(default_factory=dict)  # the row's other columns
    tokens: tuple[list[int], list[int]] | None = None  # ids and mask, for a row that has them in place of messages


class MissingImage(BrokenRow):
    def __init__(self, path: Path) -> None:
        super().__init__(f"no image at {str(path)[:300]}")
        self.path = path


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise BrokenRow(problem)


def lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in mapping.items() if value is not None}


def parsed(value: Any) -> Any:
    """CSV files and many datasets keep nested values as JSON text."""
    try:
        return JSON.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def to_conversation(row: Any, origin: str, columns: dict[str, str], folder: Path) -> Conversation:
    expect(isinstance(row, dict | list), "a row must be an object or a list of messages")
    rest = lowered(row) if isinstance(row, dict) else {"messages": row}
    names = list(rest)
    mapped = {name: rest.pop(column.strip().lower(), None) for name, column in columns.items()}

    def take(name: str) -> Any:
        return mapped[name] if name in mapped else next((rest.pop(key) for key in COLUMNS[name] if key in rest), None)

    system, tools, images = take("system"), listed(parsed(take("tools"))), listed(parsed(take("images")))
    if (turns := None if "prompt" in mapped else parsed(take("messages"))) is not None:
        expect(isinstance(turns, list), "the messages must be a list, or one written as JSON")
        if turns and isinstance(turns[0], str):
            turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    elif (ids := parsed(take("input_ids"))) is not None:
        mask = parsed(take("loss_mask"))
        expect(are_ids(ids), "input_ids must be a list of token ids")
        expect(isinstance(mask, list) and len(mask) == len(ids), "input_ids needs a loss_mask of the same length")
        if "labels" in names and "labels" not in rest:
            mask = [label != -100 for label in mask]
        expect(all(flag in (0, 1) for flag in mask), "loss_mask must hold only 0 and 1")
        return Conversation([], None, origin, rest, (ids, mask))
    elif isinstance(turns := parsed(take("turns")), list):
        turns = [turn if isinstance(turn, dict) else {"role": "user", "content": turn} for turn in turns]
    else:
        prompt = take("prompt")
        expect(prompt is not None, f"no conversation or prompt among the columns {names[:12]}; see data.columns")
        expect(not isinstance(prompt, dict) or "0" not in prompt, 'these are columns; save rows, as orient="records"')
        turns = exchange(parsed(take("history")), prompt, take("input"), take("reasoning"), take("reply"))
    expect(len(turns) <= MAX_MESSAGES, f"a conversation has at most {MAX_MESSAGES:,} messages")
    messages = [to_message(turn, folder) for turn in turns]
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, to_message({"role": "system", "content": system}, folder))
    place_images(messages, [image_address(image, folder) for image in images])
    for tool in tools:
        expect(isinstance(tool, dict) and isinstance(tool.get("function", {}), dict), "tools must be JSON schemas")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Conversation(messages, tools or None, origin, rest)


def are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int} and min(value, default=0) >= 0


def exchange(history: Any, prompt: Any, context: Any, reasoning: Any, reply: Any) -> list[Any]:
    """Alpaca, question and answer, and a prompt with or without its completion."""

    def turns_of(role: str, value: Any, **fields: Any) -> list[Any]:
        chat = parsed(value) if isinstance(value, str) and value.startswith("[") else value
        if isinstance(chat, list) and chat and isinstance(chat[0], dict) and is_message(chat[0]):
            return chat
        return [] if value is None or value == "" else [dict(role=role, content=value, **fields)]

    turns = []
    for pair in listed(history):
        expect(isinstance(pair, list) and len(pair) == 2, "history must be a list of [prompt, reply] pairs")
        turns += turns_of("user", pair[0]) + turns_of("assistant", pair[1])
    if context is not None and str(context).strip():
        expect(isinstance(prompt, str) and not isinstance(context, dict | list), "a prompt and its input must be text")
        prompt = f"{prompt}\n\n{context}" if prompt else context
    asked = turns_of("user", prompt)
    return turns + asked + turns_of("assistant", reply, reasoning=reasoning) if asked else []


def is_message(value: dict[str, Any]) -> bool:
    keys = lowered(value)
    return str(keys.get("role")).lower() in ROLES and ("content" in keys or "tool_calls" in keys)


def to_message(turn: Any, folder: Path) -> Message:
    expect(isinstance(turn, dict), "a message must be an object with a role and content")
    given, turn = turn, lowered(turn)
    spelling = str(turn.get("role", turn.get("from"))).strip().lower()
    if spelling not in ROLES:
        raise BrokenRow(f"unknown role {spelling[:40]!r} in a message with the keys {list(turn)[:8]}")
    content = turn.get("content", turn.get("value", turn.get("text")))
    calls = listed(parsed(turn.get("tool_calls") or turn.get("function_call")))
    reasoning = turn.get("reasoning_content", turn.get("reasoning", turn.get("thinking")))
    if content is None and not (calls or reasoning or "token_ids" in turn or ROLES[spelling] == "tool"):
        raise BrokenRow(f"a message of the {spelling} has no content; its keys are {list(given)[:8]}")
    if spelling in ("function_call", "tool_call"):
        content, calls = None, listed(parsed(content))
    message = {"role": ROLES[spelling], "content": to_content(content, ROLES[spelling], folder)}
    if calls:
        message["tool_calls"] = [to_call(call) for call in calls]
    if reasoning:
        expect(isinstance(reasoning, str), "reasoning must be text")
        message["reasoning_content"] = reasoning
    if len(turn) > 2 or content is None:
        expect(are_ids(turn.get("token_ids", [])), "token_ids must be a list of token ids")
        message |= {key: turn[key] for key in KEPT if key in turn}
    return message


def to_call(call: Any) -> dict[str, Any]:
    function = parsed(call.get("function", call)) if isinstance(call, dict) else {}
    expect(isinstance(function, dict) and isinstance(function.get("name"), str), "a tool call must be JSON with a name")
    # Engines parse the arguments before the template sees them.
    arguments = parsed(function.get("arguments", function.get("parameters")) or {})
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def to_content(content: Any, role: str, folder: Path) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    items = listed(content)
    if role == "tool" and not all(isinstance(item, dict) and item.get("type") in PART_TYPES for item in items):
        return json.dumps(content, ensure_ascii=False)
    parts = []
    for item in items:
        part = lowered(item) if isinstance(item, dict) else {"text": item}
        kind = str(part.get("type", "text")).lower()
        expect(kind in PART_TYPES, f"content of type {kind[:40]!r} is not supported")
        if "text" in kind:
            expect(isinstance(part.get("text"), str), "content must be text or a list of text and image parts")
            parts.append({"type": "text", "text": part["text"]})
        else:
            image = next((part[key] for key in ("image", "image_url", "url", "path") if key in part), None)
            parts.append({"type": "image", "image": image and image_address(image, folder)})
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""


def image_address(image: Any, folder: Path) -> str:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("url") or image.get("path")
    if isinstance(image, bytes):
        image = base64.b64encode(image).decode()
    expect(isinstance(image, str), "an image must be a path, a URL or encoded bytes")
    if image.startswith(("data:", "http://", "https://")):
        return image
    if len(image) > 64 and re.fullmatch(r"[A-Za-z0-9+/\r\n]+=*\s*", image) and not os.path.isfile(folder / image):
        return f"data:application/octet-stream;base64,{image}"
    path = folder / image.removeprefix("file://").replace("\\", "/")
    if not os.path.isfile(path):
        raise MissingImage(path)
    return str(path)


def place_images(messages: list[Message], images: list[str]) -> None:
    """A column's images fill empty image parts, or <image> marks in the text, or else open the first user turn."""
    for message in messages if images else []:
        if message["role"] == "user" and isinstance(message["content"], str) and "<image>" in message["content"]:
            pieces = re.split(r"\n?(<image>)\n?", message["content"])
            message["content"] = [
                {"type": "image", "image": None} if piece == "<image>" else {"type": "text", "text": piece}
                for piece in pieces
                if piece
            ]
    holes = [part for part in image_parts(messages) if not part["image"]]
    if images and not holes:
        first = next((message for message in messages if message["role"] == "user"), {})
        expect(first, "the row has images but no user turn")
        first["content"] = [{"type": "image", "image": image} for image in images] + as_parts(first["content"])
        return
    expect(len(holes) == len(images), f"the messages have places for {len(holes)} images and the row has {len(images)}")
    for hole, image in zip(holes, images, strict=True):
        hole["image"] = image


def reply_turns(messages: list[Message]) -> list[int]:
    """The assistant's turns, less the greetings that an application puts before the user's first words."""
    asked = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), 0)
    return [turn for turn, message in enumerate(messages) if turn > asked and message["role"] == "assistant"]


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if part["type"] == "image"]
