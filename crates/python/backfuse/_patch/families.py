"""Which layers of transformers and peft get which swap."""

from transformers import PreTrainedModel

from .attention import Attention
from .decoder import Decoder
from .experts import Experts, Router
from .lora import Lora
from .loss import Loss
from .mlp import Mlp
from .norms import GatedRmsNorm, LayerNorm, RmsNorm
from .stack import Stack
from .swap import Layer, Swap
from .vision import VisionAttention

# By class name, with `*` for the family's prefix. A string is the reason for leaving the layer.
Layers = dict[str, Swap | str | None]

LLAMA: Layers = {
    "*RMSNorm": RmsNorm(),
    "*MLP": Mlp(),
    "*Attention": Attention(),
    "*DecoderLayer": Decoder(),
    "*Model": Stack(),
    "*ForCausalLM": Loss(),
}
MIXTURE: Layers = {"*TopKRouter": Router(), "*Experts": Experts()}
GEMMA: Layers = LLAMA | {
    "*RMSNorm": RmsNorm(offset=1.0, mode="gemma"),
    "*DecoderLayer": Decoder(sandwich=True),
    "*ForCausalLM": Loss(softcap=True),
}
MULTIMODAL: Layers = {"*Model": None, "*TextModel": Stack(), "*ForConditionalGeneration": Loss()}
QWEN3_5: Layers = {
    **LLAMA,
    **MULTIMODAL,
    "*RMSNorm": GEMMA["*RMSNorm"],
    "*RMSNormGated": GatedRmsNorm(),
    "*Attention": Attention(head_norms=True, gated=True),
    "*TextModel": Stack(recurrent=True),
    "*GatedDeltaNet": "no fused op has the gated delta rule",
    "*VisionAttention": VisionAttention(),
    "*VisionMLP": "it has no gate",
    "LayerNorm": LayerNorm(),
}

# By the name of the folder in `transformers.models`: the prefix, and the layers.
FAMILIES: dict[str, tuple[str, Layers]] = {
    "llama": ("Llama", LLAMA),
    "mistral": ("Mistral", LLAMA | {"*Attention": Attention(always_slides=True)}),
    "qwen2": ("Qwen2", LLAMA),
    "qwen3": ("Qwen3", LLAMA | {"*Attention": Attention(head_norms=True)}),
    "qwen3_moe": (
        "Qwen3Moe",
        LLAMA | MIXTURE | {"*Attention": Attention(head_norms=True, always_slides=True)},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VL",
        LLAMA
        | MULTIMODAL
        | {
            "Qwen2MLP": Mlp(),
            "*TextModel": Stack(flat_positions_pack=False),
            "*VisionAttention": VisionAttention(),
        },
    ),
    "qwen3_5": ("Qwen3_5", QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5Moe", QWEN3_5 | MIXTURE),
    "gemma2": ("Gemma2", GEMMA | {"*Attention": Attention(softcap=True)}),
    "gemma3": ("Gemma3", GEMMA | MULTIMODAL | {"*Attention": Attention(head_norms=True)}),
}

KINDS = {
    swap.kind for _, layers in FAMILIES.values() for swap in layers.values() if isinstance(swap, Swap)
} | {Lora.kind}


def family_of(layer: Layer) -> str | None:
    homes = (base.__module__.split(".") for base in type(layer).__mro__)
    return next((home[2] for home in homes if home[:2] == ["transformers", "models"]), None)


def swap_for(layer: Layer, parent: Layer) -> Swap | str | None:
    """The layer's swap, the reason that it has none, or `None` if there is nothing to say of it."""
    if (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear"):
        return Lora()
    # PyTorch's own layers belong to the family of the layer that holds them.
    family = family_of(layer) or family_of(parent)
    if family is None:
        return None
    if family not in FAMILIES:
        outermost = isinstance(layer, PreTrainedModel) and (layer is parent or family != family_of(parent))
        return f"the family {family} is not supported" if outermost else None
    prefix, layers = FAMILIES[family]
    names = (base.__name__.replace(prefix, "*", 1) for base in type(layer).__mro__)
    return next((layers[name] for name in names if name in layers), None)
