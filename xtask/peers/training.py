"""Times a step of `backfuse finetune` beside transformers: eager, with Liger's patch, and compiled.

All train the same weights on the same text. `compiled` compiles each decoder layer, and the head with the
loss. Memory is the allocator's peak on a GPU, and the process's peak resident size on the CPU.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import training_step
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from training_step import DTYPES, LEARNING_RATE, LORA_RANK, RANDOM_MODELS, SMOLLM, WARM_UP, Result

OURS = "backfuse"
# Without these, page faults make PyTorch several times slower on the CPU.
KEEP_FREED_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1"


class Case(NamedTuple):
    tuning: str
    dtype: str
    rows: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.tuning} {self.dtype} {self.rows}x{self.tokens}"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", default="backfuse", help="the path of the program")
    add("--program-args", type=shlex.split, default=[], help="more flags for it, as --program-args='...'")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--model", choices=["smollm", *RANDOM_MODELS], help="by default qwen3 on a GPU and smollm on the CPU")
    add("--layers", type=int, help="of a random model")
    add("--experts", default="grouped_mm", help="transformers' implementation of the experts")
    add("--checkpointing", action="store_true", help="recompute each layer in backward")
    add("--shape", nargs="+", help="batch x tokens; by default 16x512 8x2048 on a GPU and 4x256 on the CPU")
    add("--dtype", nargs="+", choices=DTYPES, help="by default bf16 on a GPU and both on the CPU")
    add("--tuning", nargs="+", choices=["lora", "full"], help="by default both, or lora for moe")
    add("--variants", nargs="+", choices=[OURS, "eager", "liger", "compiled"])
    add("--rounds", type=int, default=1, help="each runs every variant afresh")
    add("--steps", type=int, default=10, help="timed, in each round")
    add(
        "--work", type=Path, default=Path("target/training"), help="keeps checkpoints and text for later runs"
    )
    add("--prepare", action="store_true", help="only write the checkpoint and the text")
    options = parser.parse_args()
    gpu = options.gpu = training_step.is_gpu(options.device)
    options.model = options.model or ("qwen3" if gpu else "smollm")
    # peft's LoRA on the experts makes torch.compile start afresh for every layer.
    peers = ["eager", *(["liger"] if gpu else []), *([] if options.model == "moe" else ["compiled"])]
    options.variants = options.variants or [OURS, *peers]
    options.cases = [
        Case(tuning, dtype, *map(int, shape.split("x")))
        for tuning in options.tuning or (["lora"] if options.model == "moe" else ["lora", "full"])
        for dtype in options.dtype or (["bf16"] if gpu else DTYPES)
        for shape in options.shape or (["16x512", "8x2048"] if gpu else ["4x256"])
    ]
    folder = options.work / f"{options.model}-{options.layers or 'all'}-layers"
    options.checkpoint = SMOLLM if options.model == "smollm" else str(folder)
    # A real tokenizer may read the text as fewer tokens than it was made of.
    options.text_tokens = (
        2 * (WARM_UP + options.steps) * max(case.rows * case.tokens for case in options.cases)
    )
    options.text = options.work / f"{options.model}-{options.text_tokens}.txt"
    return options


def tokenizer_of(options: argparse.Namespace) -> Any:
    return Tokenizer.from_file(transformers.utils.cached_file(options.checkpoint, "tokenizer.json"))


def write_checkpoint(options: argparse.Namespace) -> None:
    model = training_step.load(options.model, "bf16", options.device, options.layers)
    model.save_pretrained(options.checkpoint, max_shard_size="4GB")
    words = {f"t{index}": index for index in range(model.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{options.checkpoint}/tokenizer.json")


def prepare(options: argparse.Namespace) -> None:
    options.work.mkdir(parents=True, exist_ok=True)
    if options.model != "smollm" and not Path(options.checkpoint, "tokenizer.json").exists():
        with new_process() as process:
            process.submit(write_checkpoint, options).result()
    if not options.text.exists():
        tokenizer = tokenizer_of(options)
        ids = torch.randint(tokenizer.get_vocab_size(), [options.text_tokens], generator=torch.manual_seed(0))
        options.text.write_text(" ".join(tokenizer.decode(ids.tolist()).split()), encoding="utf-8")
    print(f"--model {options.checkpoint} --data {options.text}", flush=True)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def peak_resident_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def time_program(case: Case, options: argparse.Namespace) -> Result:
    steps = WARM_UP + options.steps
    with tempfile.TemporaryDirectory(dir=options.work) as out:
        command = [
            *(options.program, "finetune", "--model", options.checkpoint, "--data", options.text),
            *("--out", out, "--device", options.device, "--dtype", case.dtype, "--lr", LEARNING_RATE),
            *("--batch", case.rows, "--seq-len", case.tokens, "--no-shuffle", "--steps", 1000 * steps),
            *(["--full"] if case.tuning == "full" else ["--lora-rank", LORA_RANK]),
            *(["--recompute", "layers"] if options.checkpointing else []),
            *options.program_args,
        ]
        environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
        log, lines, start, waited = Path(out, "log.jsonl"), list[str](), time.perf_counter(), 0.0
        # The run is longer than needed and is killed, so that no time goes into saving it.
        with subprocess.Popen(list(map(str, command)), env=environment) as program:
            try:
                while len(lines) < steps:
                    if program.poll() is not None:
                        raise RuntimeError(f"the program ended with status {program.returncode}")
                    time.sleep(0.02)
                    lines = log.read_text().split("\n")[:-1] if log.exists() else []
                    waited = waited or (time.perf_counter() - start if lines else 0.0)
                resident = peak_resident_bytes(program.pid)
            finally:
                program.kill()
    print(f"{case} {OURS}: step 1 was logged {waited:.2f} s after the start", flush=True)
    entries = [json.loads(line) for line in lines[:steps]]
    times = [1e3 * case.rows * case.tokens / entry["tokens_per_s"] for entry in entries[WARM_UP:]]
    peak = max(entry["peak_bytes"] for entry in entries) if options.gpu else resident
    return Result(times, peak, entries[0]["loss"])


def head_and_loss(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), targets.flatten())


def time_peer(variant: str, case: Case, options: argparse.Namespace) -> Result:
    # The process may have run another case.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()

    ids = torch.tensor(tokenizer_of(options).encode(options.text.read_text(encoding="utf-8")).ids)
    shape = (WARM_UP + options.steps, case.rows, case.tokens)
    inputs, targets = (ids[start:][: torch.Size(shape).numel()].view(shape) for start in (0, 1))
    batches = zip(inputs.to(options.device), targets.to(options.device), strict=True)

    model = base = training_step.load(options.model, case.dtype, options.device, options.layers)
    if options.model == "moe":
        base.set_experts_implementation(options.experts)
    if options.checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if variant == "liger":
        training_step.apply_liger(base)
    if case.tuning == "lora":
        model = training_step.with_lora(base)
    if variant == "compiled":
        for layer in base.model.layers:
            layer.compile(dynamic=False)
    compiled_head = torch.compile(head_and_loss, dynamic=False)

    def loss() -> Any:
        inputs, targets = next(batches)
        if variant != "compiled":
            return model(input_ids=inputs, labels=inputs, shift_labels=targets, use_cache=False).loss
        hidden = base.model(input_ids=inputs, use_cache=False).last_hidden_state
        return compiled_head(hidden, base.lm_head.weight, targets)

    result = training_step.measure(training_step.with_adamw(model, loss), options.steps, options.device)
    result.peak_bytes = result.peak_bytes or peak_resident_bytes(os.getpid())
    return result


def time_variant(variant: str, results: dict[Case, dict[str, Result]], options: argparse.Namespace) -> None:
    process = new_process()
    for case in options.cases:
        # A process's peak resident size tells of one case only. On a GPU, reuse saves the time to start.
        is_reusable = options.gpu
        try:
            if variant == OURS:
                result = time_program(case, options)
            else:
                result = process.submit(time_peer, variant, case, options).result()
            print(f"{case} {variant}: {result}", flush=True)
            results[case][variant].add(result)
        except Exception as error:
            print(f"{case} {variant} failed: {type(error).__name__}: {str(error)[:600]}", flush=True)
            is_reusable = False
        if not is_reusable:
            process.shutdown()
            process = new_process()
    process.shutdown()


def print_table(results: dict[Case, dict[str, Result]], variants: list[str]) -> None:
    print(f"{'ms / GiB':<18}", *(f"{variant:>15}" for variant in variants), " against the best peer")
    for case, row in results.items():
        cells = {
            name: f"{result.median:.1f} / {result.peak_bytes / 2**30:.2f}" for name, result in row.items()
        }
        peers, ratios = [result for name, result in row.items() if name != OURS], ""
        if peers and OURS in row:
            speed = min(peer.median for peer in peers) / row[OURS].median
            memory = row[OURS].peak_bytes / min(peer.peak_bytes for peer in peers)
            ratios = f" {speed:.2f}x the speed, {memory:.2f}x the memory"
            if "liger" in row:
                ratios += f"; {row['liger'].median / row[OURS].median:.2f}x Liger's speed"
        print(f"{case!s:<18}", *(f"{cells.get(name, 'failed'):>15}" for name in variants), ratios, flush=True)


def main() -> None:
    options = arguments()
    prepare(options)
    if options.prepare:
        return
    print(training_step.describe(options.device), flush=True)
    if not options.gpu:
        os.environ["GLIBC_TUNABLES"] = KEEP_FREED_MEMORY
    results: dict[Case, dict[str, Result]] = {case: defaultdict(Result) for case in options.cases}
    for _, variant in itertools.product(range(options.rounds), options.variants):
        time_variant(variant, results, options)
    print_table(results, options.variants)


if __name__ == "__main__":
    main()
