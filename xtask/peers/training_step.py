"""A transformers model's training step and its timing, for `patched.py` and `training.py`."""

import importlib
import importlib.metadata
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
import transformers

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
# The shapes of Qwen3-0.6B and Qwen3-30B-A3B.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}
LEARNING_RATE = 1e-5
LORA_RANK = 8
WARM_UP = 3

Step = Callable[[], torch.Tensor]

transformers.logging.disable_progress_bar()


@dataclass
class Result:
    times: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    first_loss: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    def add(self, other: "Result") -> None:
        self.times += other.times
        self.peak_bytes, self.first_loss = max(self.peak_bytes, other.peak_bytes), other.first_loss

    def __str__(self) -> str:
        spread = f"{min(self.times):.1f} to {max(self.times):.1f}"
        peak = f", {self.peak_bytes / 2**30:.2f} GiB" if self.peak_bytes else ""
        return f"{self.median:.1f} ms ({spread}){peak}, first loss {self.first_loss:.4f}"


def is_gpu(device: str | torch.device) -> bool:
    return torch.device(device).type == "cuda"


def describe(device: str) -> str:
    place = torch.cuda.get_device_name(device) if is_gpu(device) else f"{torch.get_num_threads()} threads"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft"))
    return ", ".join([place, *versions])


def load(name: str, dtype: str, device: str, layers: int | None = None) -> Any:
    """SmolLM2-135M, or a random model, which has the same weights each time on one device."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    if name == "smollm":
        return auto.from_pretrained(SMOLLM, dtype=DTYPES[dtype]).to(device)
    settings = RANDOM_MODELS[name] | ({"num_hidden_layers": layers} if layers else {})
    with torch.device(device):
        return auto.from_config(transformers.AutoConfig.for_model(**settings), dtype=DTYPES[dtype])


def apply_liger(model: Any) -> None:
    liger = importlib.import_module("liger_kernel.transformers")
    getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)


def with_lora(model: Any, f32_adapters: bool = False) -> Any:
    targets: dict[str, Any] = {"target_modules": "all-linear"}
    if model.config.model_type == "qwen3_moe":
        targets = {
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
            "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        }
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, task_type="CAUSAL_LM", **targets)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=f32_adapters)


def with_adamw(model: Any, forward: Callable[[], Any]) -> Step:
    """A step on the loss that `forward` gives. It waits for the device."""
    model.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    def step() -> torch.Tensor:
        loss = forward()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if is_gpu(loss.device):
            torch.cuda.synchronize(loss.device)
        return torch.as_tensor(loss.detach())

    return step


def measure(step: Step, steps: int, device: str) -> Result:
    result = Result()
    result.first_loss, *_ = (float(step()) for _ in range(WARM_UP))
    if is_gpu(device):
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(steps):
        start = time.perf_counter()
        step()
        result.times.append(1e3 * (time.perf_counter() - start))
    if is_gpu(device):
        result.peak_bytes = torch.cuda.max_memory_allocated(device)
    return result
