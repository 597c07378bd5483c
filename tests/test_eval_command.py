"""`specdraft eval` as users type it."""

import html.parser
import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from eval_support import fit, greedy_tokens, new_draft, open_target, states_of
from miniatures import write_glm5, write_vision
from PIL import Image
from support import byte_tokenizer, overrides, specdraft, torchrun

from specdraft.cli import load_config
from specdraft.data.chat import Chat, load_chat
from specdraft.serving import report, statistics
from specdraft.serving.acceptance import Reply, Round
from specdraft.serving.folder import save_draft
from specdraft.serving.prompts import read_questions
from specdraft.serving.verifiers import Parallel

BUDGET = 12
ROWS = [
    {"turns": ["the cat", "and then?"], "category": "<script>alert(1)</script>"},
    {"turns": ["<img src=x onerror=alert(1)>"], "category": "[/bold]\x1b[2J"},
    {"question": "a mat", "answer": "is dropped", "category": "[/bold]\x1b[2J"},
]
COUNTS = ("accept_length", "drafts", "accepted_per_position")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepare(folder, path):
    """Two drafts for the target at `path`: one that half knows its replies to ROWS, and one on other layers."""
    target, chat = open_target(path), load_chat(load_config([f"target.path={path}"]))
    asked = [row["turns"][0] if "turns" in row else row["question"] for row in ROWS]
    prompts = [chat.prompt([{"role": "user", "content": text}]) for text in asked]
    replies = [greedy_tokens(target, prompt, BUDGET) for prompt in prompts]
    pairs = zip(prompts, replies, strict=True)
    documents = [states_of(target, p.input_ids.tolist() + reply, len(p.input_ids)) for p, reply in pairs]
    save_draft(fit(new_draft(target), target, documents, 25), folder / "run/draft", target.info)
    other = new_draft(target, sorted(set(replies[0])), aux_layers=(1, 2, 6))
    save_draft(other, folder / "other", target.info)
    keys = dict(target__path=path, draft__path=folder / "run/draft", eval__max_new_tokens=BUDGET, eval__timed_prompts=0)
    keys["eval__prompts"] = write_rows(folder / "prompts.jsonl", ROWS)
    return SimpleNamespace(folder=folder, keys=keys, target=target, chat=chat, replies=replies)


@pytest.fixture(scope="module")
def ready(tmp_path_factory, tiny_target):
    return prepare(tmp_path_factory.mktemp("eval"), tiny_target)


def evaluate(ready, folder, **keys):
    specdraft("eval", **ready.keys | keys, run__dir=folder)
    return json.loads((folder / "eval.json").read_text())


def counts(result):
    return [result[key] for key in COUNTS]


def replies_in(folder):
    return [json.loads(line) for line in (folder / "eval_replies.jsonl").read_text().splitlines()]


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_run_is_evaluated_on_all_turns_and_reported(ready, capsys):
    run = ready.folder / "run"
    write_rows(run / "metrics.jsonl", [{"step": 1, "loss": 3.0}, {"step": 2, "loss": None}, {"step": 3, "loss": 1.5}])
    result = evaluate(ready, run, draft__path="null", eval__timed_prompts=1)
    printed, replies = capsys.readouterr().out, replies_in(run)
    assert [reply["row"] for reply in replies] == [0, 0, 1, 2]
    assert [replies[i]["token_ids"] for i in (0, 2, 3)] == ready.replies
    said = ready.chat.tokenizer.decode(ready.replies[0], skip_special_tokens=True)
    history = [("user", "the cat"), ("assistant", said), ("user", "and then?")]
    second = ready.chat.prompt([{"role": role, "content": content} for role, content in history])
    assert replies[1]["token_ids"] == greedy_tokens(ready.target, second, BUDGET)

    accepted = [number for reply in replies for number in reply["accepted"]]
    assert result["accept_length"] == pytest.approx(1 + sum(accepted) / len(accepted)) and result["accept_length"] > 1
    assert result["interval"][0] < result["accept_length"] < result["interval"][1]
    for groups in result["by_category"], result["by_context"]:
        assert sum(group["drafts"] for group in groups.values()) == result["drafts"] == len(accepted)
    assert result["speed"]["speedup"] > 0 and result["recommended"]["steps"] >= 1 and not result["estimate"]
    assert printed.splitlines()[-1].startswith("vllm serve") and "[/bold]" in printed and "\x1b[2J" not in printed

    page = Tags((run / "eval.html").read_text())
    assert "polyline" in page.tags and not page.tags & {"script", "img", "link"}
    assert "<img src=x onerror=alert(1)>" in page.text and "<script>alert(1)</script>" in page.text


def test_odd_rows_and_foreign_metrics_give_no_traceback(ready, tmp_path, capsys):
    draft = shutil.copytree(ready.folder / "other", tmp_path / "draft")
    write_rows(tmp_path / "metrics.jsonl", [{"loss": 1.0}])
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "category": "\ud800"}, {"prompt": "\ud800"}])
    evaluate(ready, tmp_path, draft__path=draft, eval__prompts=rows, eval__limit=1)
    assert "no training curves" in capsys.readouterr().out and (tmp_path / "eval.html").is_file()
    with pytest.raises(SystemExit, match="rows.jsonl:2.*Unicode"):
        evaluate(ready, tmp_path, eval__prompts=rows)


def test_logits_that_overflow_after_the_prefill_are_refused(ready, tmp_path, monkeypatch):
    logits = Parallel.logits
    monkeypatch.setattr(Parallel, "logits", lambda *arguments: logits(*arguments) * float("nan"))
    with pytest.raises(SystemExit, match="logits are not finite"):
        evaluate(ready, tmp_path)


def test_without_prompts_the_projects_own_are_used(ready, tmp_path):
    result = evaluate(ready, tmp_path, eval__prompts="null", eval__max_new_tokens=3)
    assert result["replies"] == 24 and len(result["by_category"]) == 6


@pytest.mark.parametrize("keys", [dict(eval__tree_width=2), dict(eval__temperature=0.7, eval__sample_draft=True)])
def test_bf16_and_columns_of_ones_own(ready, tmp_path, keys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"q": "the cat"}])
    prompts = f"{{path: {rows}, columns: {{prompt: q}}}}"
    assert evaluate(ready, tmp_path, target__dtype="bfloat16", eval__prompts=prompts, **keys)["accept_length"] > 1


@pytest.mark.parametrize("keys", [{}, dict(eval__temperature=0.5, eval__top_p=0.9, eval__tree_width=2)])
def test_compared_drafts_score_as_they_do_alone(ready, tmp_path, keys):
    other, trained = ready.folder / "other", ready.keys["draft__path"]
    both = evaluate(ready, tmp_path, draft__path=other, eval__compare=f"[{trained}]", **keys)
    alone = evaluate(ready, tmp_path, eval__batch_size=1, **keys)
    assert counts(both["compared"][0]) == counts(alone)
    assert counts(both) == counts(evaluate(ready, tmp_path, draft__path=other, **keys)) != counts(alone)
    gain = both["compared"][0]["difference"]["accept_length"]
    assert gain == pytest.approx(alone["accept_length"] - both["accept_length"])


def dump_replies(ready, folder, **keys):
    prompts = write_rows(folder / "first.jsonl", [{"prompt": row.get("question") or row["turns"][0]} for row in ROWS])
    keys |= dict(target__path=ready.keys["target__path"], data__path=prompts, generate__max_new_tokens=BUDGET)
    specdraft("generate", **keys, run__dir=folder / "generated", dump__path=folder / "dump", dump__dtype="float32")
    return folder / "dump"


def test_replay_and_several_ranks_give_the_same_counters(ready, tmp_path):
    live = evaluate(ready, tmp_path, eval__turns=1)
    dump = dump_replies(ready, tmp_path, generate__overrun=3)
    replayed = evaluate(ready, tmp_path, eval__mode="replay", dump__path=dump)
    assert counts(replayed) == counts(live) and not replayed["estimate"] and replayed["target_agreement"] == 1
    assert replayed["by_context"] == live["by_context"] and live["replies"] == 3

    keys = [*overrides(**ready.keys, eval__turns=1, dump__path=dump)]
    script = tmp_path / "both.py"
    script.write_text(
        "import contextlib, sys\n"
        "from specdraft import cli, ranks\n"
        "from specdraft.commands import eval\n"
        "with ranks.join_world() as world:\n"
        "    eval.join_world = lambda: contextlib.nullcontext(world)\n"
        "    for name, key in ('live', 'seed=0'), ('replay', 'eval.mode=replay'), ('one', 'eval.limit=1'):\n"
        "        cli.main(['eval', *sys.argv[2:], key, f'run.dir={sys.argv[1]}/{name}'])\n"
    )
    torchrun(2, script, tmp_path, *keys)
    for name in "live", "replay":
        shared = json.loads((tmp_path / name / "eval.json").read_text())
        assert counts(shared) == counts(live) and shared["interval"] == live["interval"]
    assert [reply["token_ids"] for reply in replies_in(tmp_path / "one")] == ready.replies[:1]


def test_replay_of_other_text_is_labelled_an_estimate(ready, tmp_path, chats, capsys):
    result = evaluate(ready, tmp_path, eval__mode="replay", eval__prompts=chats, eval__limit=4)
    assert result["estimate"] and result["target_agreement"] < 0.5
    assert "An estimate" in capsys.readouterr().out and "(estimate)" in (tmp_path / "eval.html").read_text()
    sampled = dump_replies(ready, tmp_path, generate__temperature=2, generate__overrun=3)
    assert evaluate(ready, tmp_path, eval__mode="replay", dump__path=sampled)["estimate"]


def test_replay_keeps_categories_and_turns(ready, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*ROWS, {"prompt": "a hat", "category": 0}])
    keys = dict(target__path=ready.keys["target__path"], data__path=rows, generate__max_new_tokens=BUDGET)
    dump = dict(dump__path=tmp_path / "dump", dump__dtype="float32")
    specdraft("generate", **keys, **dump, generate__overrun=3, run__dir=tmp_path / "generated")
    (written,) = (tmp_path / "generated").glob("*.jsonl")
    for keys in {}, dict(eval__turns=1, eval__limit=2):
        live = evaluate(ready, tmp_path, eval__prompts=rows, **keys)
        assert keys or "0" in live["by_category"]
        for stored in {}, dump:
            replayed = evaluate(ready, tmp_path, eval__mode="replay", eval__prompts=written, **keys, **stored)
            for key in *COUNTS, "replies", "interval", "by_category", "estimate":
                assert replayed[key] == live[key], key


def test_replay_of_replies_cut_before_the_budget_is_an_estimate(ready, tmp_path):
    keys = dict(eval__mode="replay", dump__path=dump_replies(ready, tmp_path), eval__max_new_tokens=2 * BUDGET)
    result = evaluate(ready, tmp_path, **keys, draft__path=ready.folder / "run/draft", eval__steps=1)
    cut = [reply for reply in ready.replies if not set(reply) & set(ready.chat.stop_ids)]
    assert result["estimated_replies"] == len(cut) > 0


def test_a_later_turn_follows_the_message_that_an_engine_returns(ready, tmp_path, monkeypatch):
    parsed = {"role": "assistant", "content": "without its reasoning"}
    monkeypatch.setattr(Chat, "message", lambda self, ids, stopped: parsed)
    evaluate(ready, tmp_path, eval__limit=1)
    second = ready.chat.prompt(
        [{"role": "user", "content": "the cat"}, parsed, {"role": "user", "content": "and then?"}]
    )
    assert replies_in(tmp_path)[1]["token_ids"] == greedy_tokens(ready.target, second, BUDGET)


def test_replay_after_training_takes_the_held_out_samples(ready, tmp_path, chats, capsys):
    target = ready.keys["target__path"]
    specdraft("train", target__path=target, data__path=chats, run__dir=tmp_path, train__epochs=2, seed=5)
    assert (tmp_path / "states").is_dir()  # of the training data, which must not get in the way of other rows
    keys = dict(eval__mode="replay", draft__path="null", eval__max_new_tokens=1000)
    held_out = evaluate(ready, tmp_path, **keys, eval__prompts="null", data__path=chats)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert held_out["held_out"] and not held_out["training_data"] and "run held out" in capsys.readouterr().out
    assert held_out["accept_length"] == pytest.approx(last["accept_length"])
    assert evaluate(ready, tmp_path, **keys, eval__prompts=chats)["training_data"]
    assert "was trained on" in capsys.readouterr().out
    assert not evaluate(ready, tmp_path, **keys)["training_data"]


def test_the_glm_recipe_evaluates_as_it_was_typed(tmp_path, chats):
    keys = dict(target__path=write_glm5(tmp_path / "glm"), data__path=chats, run__dir=tmp_path / "run")
    specdraft("train", "+exp=glm53", **keys, train__max_steps=1)
    specdraft("eval", "+exp=glm53", **keys)
    result = json.loads((tmp_path / "run/eval.json").read_text())
    assert result["held_out"] and result["estimate"] and result["drafts"] and not result["training_data"]


def test_no_serve_line_is_printed_for_what_would_serve_otherwise(ready, tmp_path, capsys):
    evaluate(ready, tmp_path, eval__limit=1, eval__tree_width=2)
    printed = capsys.readouterr().out
    assert "depth 3 and 10 tokens" in printed and "vllm serve" not in printed
    config = shutil.copytree(ready.folder / "other", tmp_path / "foreign") / "config.json"
    ours = ("specdraft", "eagle_aux_hidden_state_layer_ids")  # SpecForge writes only SGLang's layer ids
    config.write_text(json.dumps({key: v for key, v in json.loads(config.read_text()).items() if key not in ours}))
    evaluate(ready, tmp_path, eval__limit=1, draft__path=config.parent)
    printed = capsys.readouterr().out
    assert "specdraft export" in printed and "vllm serve" not in printed


def test_the_streamed_glm_miniature_is_replayed_to_the_live_counters(tmp_path):
    ready = prepare(tmp_path, write_glm5(tmp_path / "glm"))
    live = evaluate(ready, tmp_path, eval__turns=1)
    dump = dump_replies(ready, tmp_path, generate__overrun=3)
    (written,) = (tmp_path / "generated").glob("*.jsonl")
    for keys in dict(dump__path=dump), dict(eval__prompts=written):
        replayed = evaluate(ready, tmp_path, target__mode="stream", **keys)
        assert (replayed["mode"], replayed["estimate"], counts(replayed)) == ("replay", False, counts(live))
    assert live["accept_length"] > 1 and live["speed"] is None


def test_images_are_evaluated(tmp_path):
    target = open_target(write_vision(tmp_path / "target", "qwen3_vl"))
    save_draft(new_draft(target), tmp_path / "draft", target.info)
    for colour in "red", "blue":
        Image.new("RGB", (32, 24), colour).save(tmp_path / f"{colour}.png")
    rows = [{"turns": ["what?", "why?"], "image": f"{colour}.png"} for colour in ("red", "blue")] + [
        {"prompt": "what?"}
    ]
    keys = dict(target__path=tmp_path / "target", eval__prompts=write_rows(tmp_path / "rows.jsonl", rows))
    specdraft("eval", **keys, run__dir=tmp_path, eval__max_new_tokens=8, eval__timed_prompts=1)
    assert len({tuple(reply["token_ids"]) for reply in replies_in(tmp_path)}) == 5


@pytest.fixture
def server():
    """A stand-in for both engines. Every request takes 5 rounds, which accept 0, 0, 1, 1 and 3 tokens."""
    state = SimpleNamespace(name="vllm", requests=[], steps=3, status=200, tokens=[])

    class Handler(BaseHTTPRequestHandler):
        def answer(self, body, status=200):
            self.send_response(status if self.headers["Authorization"] == "Bearer secret" else 401)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def do_GET(self):
            if self.path == "/v1/models":
                return self.answer({"data": [{"id": "served", "owned_by": state.name}]})
            lines, name = [], "vllm:spec_decode_num"
            for engine, served in enumerate([100, len(state.requests)]):
                lines.append(f'{name}_drafts_total{{engine="{engine}"}} {5.0 * served}')
                lines.append(f'{name}_drafts_created{{engine="{engine}"}} 1.7e+09')
                for position, hits in enumerate([3, 1, 1][: state.steps]):
                    labels = f'{{engine="{engine}",position="{position}"}}'
                    lines.append(f"{name}_accepted_tokens_per_pos_total{labels} {1.0 * hits * served}")
            self.answer("\n".join(lines))

        def do_POST(self):
            state.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            meta = {"spec_verify_ct": 5, "spec_correct_drafts_histogram": [2, 2, 0, 1]}
            bodies = {"/generate": {"output_ids": state.tokens, "meta_info": meta}}
            bodies["/v1/completions"] = {"choices": [{"token_ids": state.tokens}]}
            self.answer(bodies[self.path], state.status)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{stand_in.server_port}/v1"
        yield state
        stand_in.shutdown()


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_an_engines_counters_go_beside_ours(ready, tmp_path, server, monkeypatch, capsys, name):
    monkeypatch.setenv("SPECDRAFT_API_KEY", "secret")
    server.name, server.tokens = name, ready.replies[0]
    engine = evaluate(ready, tmp_path, eval__server=server.url)["engine"]
    assert (engine["name"], engine["same_replies"], counts(engine)) == (name, 1, [2.0, 20, [12, 4, 4]])
    first = ready.chat.prompt([{"role": "user", "content": "the cat"}]).input_ids.tolist()
    assert first in [request.get("prompt") or request["input_ids"] for request in server.requests]
    printed = capsys.readouterr().out
    assert "12 4 4" in printed and "secret" not in printed + (tmp_path / "eval.json").read_text()


def test_engine_faults_are_named_and_lose_nothing(ready, tmp_path, server, monkeypatch):
    with pytest.raises(SystemExit, match="401.*SPECDRAFT_API_KEY"):
        evaluate(ready, tmp_path, eval__server=server.url)
    monkeypatch.setenv("SPECDRAFT_API_KEY", "secret")
    with pytest.raises(SystemExit, match="vLLM drafts chains"):
        evaluate(ready, tmp_path, eval__server=server.url, eval__tree_width=2)
    server.steps = 2
    with pytest.raises(SystemExit, match="set eval.steps=2"):
        evaluate(ready, tmp_path, eval__server=server.url)
    server.steps, server.status = 3, 500
    with pytest.raises(SystemExit, match="answered 500"):
        evaluate(ready, tmp_path, eval__server=server.url)
    assert json.loads((tmp_path / "eval.json").read_text())["drafts"] > 0


@pytest.mark.parametrize(
    "keys,message",
    [
        (dict(draft__path="null"), "holds no draft"),
        (dict(eval__prompts="/no/prompts.jsonl"), "no file or folder"),
        (dict(eval__max_new_tokens=5000), "prompts.jsonl:1.*the target has 2048"),
        *(
            ({f"{section}__server": address}, f"{section}.server {message}")
            for section in ("eval", "generate")
            for address, message in [
                ("http://[x", "is not a URL"),
                ("http://127.0.0.1:port", "is not a URL"),
                ("http://", "is not a URL"),
                ("127.0.0.1:1", "must begin"),
                ("http://me:secret@127.0.0.1:1", "takes no password"),
            ]
        ),
        (dict(eval__steps=0), "eval.steps must be positive"),
        (dict(eval__temperature=1e-60), "eval.temperature is below"),
        (dict(eval__top_p=0), "eval.top_p"),
        (dict(eval__sample_draft=True), "needs eval.temperature"),
        (dict(eval__mode="replay", eval__temperature=1), "greedy chains"),
        (dict(eval__mode="replay", eval__prompts="null"), "needs replies"),
        (dict(target__mode="stream", eval__prompts="mt_bench"), "needs replies"),
        (dict(eval__mode="live", target__mode="stream"), "cannot decode"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(ready, tmp_path, keys, message):
    with pytest.raises(SystemExit, match=message):
        evaluate(ready, tmp_path, **keys)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name,rows,turns", [("mt_bench", 80, 2), ("humaneval", 164, 1), ("gsm8k", 200, 1)])
def test_a_named_set_asks_what_its_file_asks(shared, monkeypatch, name, rows, turns):
    file = shared / f"data/eval/{name}.jsonl"
    from_file = read_questions(load_config([f"eval.prompts={file}"]))
    assert len(from_file) == rows and {(len(q.messages), len(q.follow_ups)) for q in from_file} == {(1, turns - 1)}
    published = [json.loads(line) for line in file.read_text().splitlines()]
    published = [{"prompt": row.get("turns")} | row for row in published]  # the hub's name for MT-Bench's turns
    monkeypatch.setattr("datasets.load_dataset", lambda **arguments: published)
    for spelling in [name, "MT-Bench", "Spec-Bench"] if name == "mt_bench" else [name]:
        named = read_questions(load_config([f"eval.prompts={spelling}"]))
        assert [(q.messages, q.follow_ups, q.category) for q in named] == [
            (q.messages, q.follow_ups, q.category) for q in from_file
        ]


@pytest.mark.parametrize("rows", [5, 40])
def test_the_interval_covers_the_true_length_19_times_in_20(rows):
    rng, covered = random.Random(0), 0
    for _ in range(400):
        eases = [rng.uniform(0.1, 0.9) for _ in range(rows)]  # rounds of one prompt are alike
        rounds = [[Round(1, int(rng.random() < ease), None, False) for _ in range(20)] for ease in eases]
        low, high = statistics.measure([Reply([], rounds=own, row=i) for i, own in enumerate(rounds)], 1)["interval"]
        covered += low <= 1.5 <= high
    assert 0.91 < covered / 400 < 0.98


def test_the_recommendation_weighs_tokens_against_cost():
    # Lengths 1.5, 1.75, 1.875 at costs 1.1, 1.2, 1.3.
    assert statistics.recommend([0.5, 0.5], 0.1) == {
        "steps": 2,
        "speedup": pytest.approx(1.75 / 1.2),
        "token_cost": 0.1,
    }
    assert statistics.recommend([0.95], 0.01)["steps"] == 8 and statistics.recommend([0.2, 0.1], 0.3)["steps"] == 1


def test_coloured_pieces_spell_the_reply():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("aé€bcdef")  # 1, 2 and 3 bytes
    rounds = [Round(1, 3, None, False), Round(5, 2, tokens[0], False), Round(8, 3, None, False)]
    pieces = [tuple(piece.values()) for piece in report.pieces(Reply([], tokens, 10, rounds), tokenizer)]
    assert pieces == [
        ("a", "target", ""),
        ("é", "accepted", ""),
        ("€b", "accepted", ""),
        ("c", "rejected", "a"),
        ("de", "accepted", ""),
    ]
