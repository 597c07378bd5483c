"""How a streamed target uses memory. Sizes follow from total memory, so a rerun repeats them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from specdraft.errors import require
from specdraft.ranks import World
from specdraft.target.skeleton import Skeleton
from specdraft.target.weights import Bundle

# Shares of the device.
RESIDENT = 0.6  # weights up to this size stay
TEMPORARIES = 0.15  # inside one layer
DRAFT = 0.25  # the draft, its optimizer and its own copy of the ends
HOST = 0.5  # of the host, for a window's states
# At 10,000 tokens/s, the first hides reading 328 GB at 7 GB/s and the second at 0.8 GB/s.
LEAST_WINDOW, MOST_WINDOW = 1 << 19, 1 << 22


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


@dataclass(frozen=True)
class Plan:
    window_tokens: int  # on each rank
    device_tokens: int  # of a window, whose residual streams stay on the device
    spare: int  # bytes for keeping this rank's shares of the layers
    text: str


def plan_stream(skeleton: Skeleton, bundles: Sequence[Bundle], world: World, streams: int, tokens: int) -> Plan:
    """`tokens` is the size of the data, over all ranks."""
    target, memory, on_cpu = skeleton.target, world.device_memory, world.device.type == "cpu"
    stored, largest = sum(bundle.size for bundle in bundles), max(bundle.size for bundle in bundles)
    inside = {*skeleton.names(skeleton.layers), *skeleton.names(skeleton.model.get_output_embeddings())}
    ends = sum(tensor.nbytes for name, tensor in skeleton.empty.items() if name not in inside)
    weights = ends + largest * (1 + target.prefetch) + max(bundle.copied_bytes() for bundle in bundles)
    require(
        weights < memory * (1 - TEMPORARIES),
        f"streaming {target.path} needs {gigabytes(weights)} for weights, too much for a device of {gigabytes(memory)}"
        + "; target.prefetch=false saves one layer" * target.prefetch,
    )
    free = max(0, int(memory * (1 - TEMPORARIES - DRAFT)) - weights)
    row = skeleton.text.hidden_size * skeleton.dtype.itemsize
    moving, kept = streams * row, 4 * row  # bytes a token: between layers; three aux states and the final one
    share = stored // world.size
    # With every share kept, a pass reads no disk and a short window is enough.
    spare = share + (1 << 20) if world.size > 1 and share + moving * LEAST_WINDOW // 8 < free else 0
    room = max(0, free - spare) // (moving + kept if on_cpu else moving)
    host = int(world.host_memory * HOST)
    if on_cpu:
        window = max(room // 2, 1)
    else:
        wanted = room if spare else max(room, LEAST_WINDOW)
        window = min(wanted, host // kept, (host + room * moving) // (kept + moving))
    window = target.window_tokens or min(window, MOST_WINDOW)
    used = min(window, math.ceil(tokens / world.size))
    on_device = used if on_cpu else min(used, room)
    on_host = used * kept + (used - on_device) * moving
    require(
        on_host < world.host_memory,
        f"target.window_tokens={window} needs {gigabytes(on_host)} of the host's {gigabytes(world.host_memory)}",
    )
    passes = math.ceil(tokens / world.size / window)
    device = weights + spare + on_device * moving
    lines = [
        f"plan for streaming {target.path}, {len(bundles)} layers, on each of {world.size} rank(s):",
        f"  device memory  {gigabytes(device)} of {gigabytes(memory)}: weights {gigabytes(weights)}, kept shares "
        f"{gigabytes(spare)}, streams {gigabytes(on_device * moving)}; up to {gigabytes(memory * TEMPORARIES)} more "
        "inside a layer",
        f"  host memory    {gigabytes(on_host)} of {gigabytes(world.host_memory)}, for a window's states",
        f"  disk           {gigabytes(stored)} of layers; a rank reads {gigabytes(share)} "
        + ("once" if spare else "in each pass"),
        f"  passes         about {passes} an epoch: {tokens:,} tokens, up to {window:,} a window",
    ]
    return Plan(window, window if on_cpu else room, spare, "\n".join(lines))
