"""What `patch` returns."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class PatchReport:
    """Layers by their names in `model.named_modules()`, where the model itself is `""`."""

    device: str
    patched: dict[str, str] = field(default_factory=dict)
    """The kind of swap that each has, from this call or an earlier one."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each stays as it was."""

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(self.patched.values()).items())
        lines = [f"Patched on {self.device}: {kinds or 'nothing'}"]
        for reason in dict.fromkeys(self.left.values()):
            first, *others = (name for name, why in self.left.items() if why == reason)
            more = f" and {len(others)} more" if others else ""
            lines.append(f"Left {first or 'the model'}{more}: {reason}")
        return "\n".join(lines)
