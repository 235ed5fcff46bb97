"""What `train_llama.py` needs around it: arguments, a model, and ranks. Run this file to start the ranks too."""

import argparse
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tpbackend.runtime.sharing import gpu_sharing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "random"
FAMILIES = ("llama", "mistral", "qwen2")  # whose layers the example's plan fits
TEXT = (
    "A large language model is too big for one device, so each of its layers is split across several. Every device "
    "multiplies its own slice of the weights, and before and after each multiplication they exchange what they have "
    "computed. While the numbers travel, the devices stand idle, unless the work is arranged so that the pieces which "
    "have already arrived are used while the others are still on their way. "
)


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a Llama-style model with tpbackend.")
    parser.add_argument("--model", default=MODEL, help=f"a Hugging Face name, a folder, or '{RANDOM}' for a small one")
    parser.add_argument("--ranks", type=positive, help="default: the fewest that can share the attention heads")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: GPUs if enough")
    parser.add_argument("--steps", type=positive, default=3, help="timed steps, after the first")
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--tokens", type=positive, default=96, help="in a sequence; rounded up to fit the ranks")
    return parser.parse_args()


def say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def load_config(name: str) -> Any:
    if name == RANDOM:
        sizes = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 12, "num_key_value_heads": 12}
        return transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    return transformers.AutoConfig.from_pretrained(name)


def check_ranks(config: Any, ranks: int | None) -> int:
    if config.model_type not in FAMILIES:
        sys.exit(f"The demo shards {', '.join(FAMILIES)} models, and this one is a {config.model_type}.")
    heads = config.num_key_value_heads
    fitting = [count for count in range(1, heads + 1) if heads % count == 0]
    if ranks is not None and ranks not in fitting:
        sys.exit(f"{ranks} ranks cannot share this model's {heads} key-value heads. Use one of {fitting}.")
    return ranks or fitting[:2][-1]


def join_ranks(arguments: argparse.Namespace) -> DeviceMesh:
    if "WORLD_SIZE" not in os.environ:
        sys.exit("Start this with torchrun, or run demo_setup.py, which starts the ranks itself.")
    ranks, rank, gpus = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    device = arguments.device if arguments.device != "auto" else "cuda" if gpus >= local else "cpu"
    sharing = device == "cuda" and gpus < local
    if device == "cuda":
        if not gpus:
            sys.exit("--device cuda, but PyTorch sees no GPU.")
        if sharing:
            os.environ.update(gpu_sharing(rank))
        torch.cuda.set_device(rank % gpus)
    else:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // local, 1))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    say(f"{ranks} ranks on {device}" + ", taking turns on a GPU: times mean nothing" * sharing)
    return init_device_mesh(device, (ranks,))


def load(arguments: argparse.Namespace, mesh: DeviceMesh) -> tuple[Any, torch.Tensor]:
    """The whole model and a batch of text, the same on every rank."""
    transformers.logging.disable_progress_bar()
    # The profiler, which counts the fused calls, is talkative.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    config = load_config(arguments.model)
    check_ranks(config, mesh.size())
    say(f"Loading {arguments.model}")
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else torch.float32
    torch.manual_seed(0)
    if arguments.model == RANDOM:
        model, text = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), list(TEXT.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        text = transformers.AutoTokenizer.from_pretrained(arguments.model)(TEXT).input_ids
    length = -(-arguments.tokens // mesh.size()) * mesh.size()
    tokens = torch.tensor(text)[torch.arange(arguments.batch * length) % len(text)].view(arguments.batch, length)
    return model.to(mesh.device_type), tokens.to(mesh.device_type)


def fetch(name: str, ranks: int | None) -> str:
    """Download once, before the ranks start. Returns the model to use."""
    if name == RANDOM:
        return name
    say(f"Fetching {name}")
    try:
        check_ranks(load_config(name), ranks)
        transformers.AutoTokenizer.from_pretrained(name)
        transformers.AutoModelForCausalLM.from_pretrained(name)
    except (OSError, ValueError, RuntimeError) as error:
        cause = "The folder holds no complete model" if Path(name).is_dir() else "There is no network, or no such model"
        say(f"Could not load {name}. {cause}: {str(error).splitlines()[0]}")
        if sys.stdin.isatty() and input("Use a small random model instead? [Y/n] ").strip().lower() in ("", "y", "yes"):
            return RANDOM
        sys.exit(f'A small random model needs no network: make demo ARGS="--model {RANDOM}"')
    return name


def start_ranks() -> None:
    arguments = parse_arguments()
    model = fetch(arguments.model, arguments.ranks)
    ranks = check_ranks(load_config(model), arguments.ranks)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*torchrun, str(Path(__file__).with_name("train_llama.py")), *sys.argv[1:], "--model", model]
    sys.exit(subprocess.call(command, env={"OMP_NUM_THREADS": "1", **os.environ, "HF_HUB_OFFLINE": "1"}))


if __name__ == "__main__":
    start_ranks()
