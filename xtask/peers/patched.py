"""Times a training step of a transformers model: as it is, with Liger's patch, and with ours.

On a GPU the model has Qwen3-0.6B's shape and random weights. On the CPU it is SmolLM2-135M.
"""

import argparse
import gc
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import training_step
from training_step import DTYPES, Result, Step
from transformers.models.qwen3 import modeling_qwen3

import backfuse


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
        model = training_step.load("qwen3" if options.gpu else "smollm", options.dtype, options.device)
        batch = batch_for(model, options)
        if variant == "liger":
            training_step.apply_liger(model)
        if tuning == "lora":
            model = training_step.with_lora(model, options.f32_adapters)
        if variant == "backfuse":
            report = backfuse.patch(model, leave=options.leave)
            if report.left and not options.leave:
                raise SystemExit(str(report))
        autocast = options.f32_adapters and tuning == "lora"

        def loss() -> Any:
            with torch.autocast(torch.device(options.device).type, DTYPES[options.dtype], enabled=autocast):
                return model(**batch, use_cache=False).loss

        yield training_step.with_adamw(model, loss)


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
    print(f"{options.dtype}, {options.shape}; {training_step.describe(options.device)}")
    for tuning in options.tuning:
        results = {variant: Result() for variant in options.variants}
        for turn in range(options.rounds):
            for variant, result in results.items():
                with training(variant, tuning, options) as step:
                    result.add(training_step.measure(step, options.steps, options.device))
                    if options.profile and variant != "unpatched" and turn == options.rounds - 1:
                        print(f"{tuning}, {variant}:")
                        profile(step, options.gpu)
                del step
                gc.collect()
                torch.cuda.empty_cache()
        for variant, result in results.items():
            print(f"{tuning} {variant}: {result}", flush=True)


if __name__ == "__main__":
    main()
