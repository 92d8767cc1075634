"""Times a training step of a transformers model: as it is, with Liger's patch, and with ours.

On a GPU the model has Qwen3-0.6B's shape and random weights. On the CPU it is SmolLM2-135M.
"""

import argparse
import gc
import importlib.metadata
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3

import backfuse

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
WARM_UP = 2

Step = Callable[[], torch.Tensor]


@dataclass
class Result:
    times: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    first_loss: float = 0.0


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--shape", help="batch x tokens; by default 8x2048 on a GPU and 4x256 on the CPU")
    parser.add_argument("--tuning", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--variants", nargs="+", choices=["unpatched", "liger", "backfuse"])
    parser.add_argument("--rounds", type=int, default=2, help="each builds every variant afresh")
    parser.add_argument("--steps", type=int, default=5, help="timed, in each round")
    parser.add_argument("--padded", action="store_true", help="pad up to half of each row, on the right")
    parser.add_argument("--f32-adapters", action="store_true", help="as peft's default, under autocast")
    parser.add_argument("--leave", nargs="+", default=[], help="kinds of swap to do without")
    parser.add_argument("--profile", action="store_true", help="print the kernels that take longest")
    options = parser.parse_args()
    options.gpu = torch.device(options.device).type == "cuda"
    options.shape = options.shape or ("8x2048" if options.gpu else "4x256")
    liger = ["liger"] if options.gpu and importlib.util.find_spec("liger_kernel") else []
    options.variants = options.variants or ["unpatched", *liger, "backfuse"]
    return options


def load(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    auto, dtype = transformers.AutoModelForCausalLM, DTYPES[options.dtype]
    if not options.gpu:
        return auto.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=dtype).to(options.device)
    with torch.device(options.device):
        return auto.from_config(transformers.Qwen3Config(**QWEN3_0_6B), dtype=dtype)


def batch_for(model: Any, options: argparse.Namespace) -> dict[str, torch.Tensor]:
    rows, tokens = map(int, options.shape.split("x"))
    ids = torch.randint(model.config.vocab_size, (rows, tokens), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    if options.padded:
        kept = torch.arange(tokens) < torch.linspace(tokens, tokens // 2, rows)[:, None]
        batch |= {"attention_mask": kept.long(), "labels": ids.masked_fill(~kept, -100)}
    return {name: tensor.to(options.device) for name, tensor in batch.items()}


@contextmanager
def training(variant: str, tuning: str, options: argparse.Namespace) -> Iterator[Step]:
    # Liger replaces members of the family's module, which the other variants must not see.
    with mock.patch.dict(vars(modeling_qwen3)):
        model = load(options)
        batch = batch_for(model, options)
        if variant == "liger":
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3(model=model)
        if tuning == "lora":
            config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config, autocast_adapter_dtype=options.f32_adapters)
        if variant == "backfuse":
            report = backfuse.patch(model, leave=options.leave)
            if report.left and not options.leave:
                raise SystemExit(str(report))
        model.train()
        optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
        autocast = options.f32_adapters and tuning == "lora"

        def step() -> torch.Tensor:
            with torch.autocast(torch.device(options.device).type, DTYPES[options.dtype], enabled=autocast):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            if options.gpu:
                torch.cuda.synchronize(options.device)
            return torch.as_tensor(loss.detach())

        yield step


def measure(step: Step, result: Result, options: argparse.Namespace) -> None:
    result.first_loss, *_ = (float(step()) for _ in range(WARM_UP))
    if options.gpu:
        torch.cuda.reset_peak_memory_stats(options.device)
    for _ in range(options.steps):
        start = time.perf_counter()
        step()
        result.times.append(1e3 * (time.perf_counter() - start))
    if options.gpu:
        result.peak_bytes = max(result.peak_bytes, torch.cuda.max_memory_allocated(options.device))


def profile(step: Step, gpu: bool) -> None:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if gpu else kinds.CPU]) as profiler:
        step()
    events = [
        (event.self_device_time_total if gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
    ]
    print(f"{sum(micros for micros, *_ in events) / 1e3:9.2f} ms in all")
    for micros, count, name in sorted(events, reverse=True)[:24]:
        print(f"{micros / 1e3:9.2f} ms {count:5} x {name[:110]}")


def main() -> None:
    options = arguments()
    transformers.logging.disable_progress_bar()
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")
    )
    place = (
        torch.cuda.get_device_name(options.device) if options.gpu else f"{torch.get_num_threads()} threads"
    )
    print(f"{place}, {options.dtype}, {options.shape}; {versions}")
    for tuning in options.tuning:
        results = {variant: Result() for variant in options.variants}
        for turn in range(options.rounds):
            for variant, result in results.items():
                with training(variant, tuning, options) as step:
                    measure(step, result, options)
                    if options.profile and variant != "unpatched" and turn == options.rounds - 1:
                        print(f"{tuning}, {variant}:")
                        profile(step, options.gpu)
                del step
                gc.collect()
                torch.cuda.empty_cache()
        for variant, result in results.items():
            spread = f"{min(result.times):.1f} to {max(result.times):.1f}"
            peak = f", {result.peak_bytes / 2**30:.2f} GiB" if options.gpu else ""
            median = statistics.median(result.times)
            print(
                f"{tuning} {variant}: {median:.1f} ms ({spread}){peak}, first loss {result.first_loss:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
