"""LoRA and DoRA, through peft. Importing this imports peft, which takes seconds."""

from fstep.models.loading.adapters.attaching import attach, check, on_hollow, preview
from fstep.models.loading.adapters.merging import merge
from fstep.models.loading.adapters.saving import held, save

__all__ = ["attach", "check", "held", "merge", "on_hollow", "preview", "save"]
