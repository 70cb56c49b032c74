"""Opening a run, a checkpoint or any model to answer prompts, with how it was prompted in training."""

from argparse import Namespace
from pathlib import Path

from fstep.core.ranks import find_device
from fstep.core.state import Params
from fstep.data.config import DataConfig
from fstep.data.processor import Processor
from fstep.errors import InputError
from fstep.hf.hub import UNPINNED
from fstep.hf.pretrained import open_pretrained
from fstep.models.execution import Execution, find_precision
from fstep.models.model import Model
from fstep.objectives.rl import rollout
from fstep.run import restoring
from fstep.run.console import note
from fstep.run.folder import RunFolder, SavedRun, run_of_export
from fstep.run.mirror import local
from fstep.serving.prompts import Prompter
from fstep.serving.scheduler import Scheduler
from fstep.settings import is_url
from fstep.storage import owned


class Answerer:
    """The model that a command names. Its weights are not read until `load`."""

    def __init__(self, arguments: Namespace, saved: SavedRun | None) -> None:
        self._arguments = arguments
        self._saved = saved
        name = arguments.model
        # A run in an object store has been fetched, and is not asked for again, since it may have gone on.
        self._place = str(saved.checkpoint or saved.folder.path) if saved and is_url(name) else local(name)
        path = Path(self._place).expanduser()
        folder = saved.folder if saved else run_of_export(self._place) or RunFolder(path)
        record = folder.record
        self._config = config = record.plan.config if record else None
        if saved and not saved.is_export:
            self.source = restoring.base_of(saved)
        else:
            pins = record.plan.pins if record else UNPINNED
            self.source = open_pretrained(self._place, "the model", trust=arguments.trust_remote_code, pins=pins)
        if config.objective.head == "reward" if config else self.source.scores:
            raise InputError(f"{name} is a reward model, which scores text and writes none.")
        described = owned.description(path)  # an export that lies outside its run
        self.chat = self._uses_chat(restoring.read_prompting(folder).chat if config else described.get("chat"))
        """Whether prompts go through the chat template."""
        options = config.data.template_options if config else described.get("template_options", {})
        self.data = DataConfig(path="-", template_options=options if self.chat else {})
        self.stop = set(restoring.stop_tokens(folder, self.source.tokenizer))
        """The tokens at which it was trained to stop."""
        self.stop |= rollout.stop_ids(self.source.tokenizer, config.objective.stop_tokens if config else ())

    def load(self) -> tuple[Model, Params]:
        arguments = self._arguments
        saved = self._saved
        device = find_device(arguments.device)
        execution = Execution(find_precision(arguments.precision, device, self.source.width))
        pictures = bool(arguments.image)
        if saved:
            model, params = restoring.restore(saved, device, execution=execution, pictures=pictures)[:2]
        else:
            model, params = restoring.published(
                self._place,
                device,
                self._config.model.quantize if self._config else None,
                trust=arguments.trust_remote_code,
                execution=execution,
                pins=self.source.pins,
                pictures=pictures,
            )
        manner = "go through the chat template" if self.chat else "are continued as plain text"
        note("model", f"{saved.describe() if saved else arguments.model}; prompts {manner}")
        return model, params

    def scheduler(self) -> Scheduler:
        """Load it, to answer requests."""
        model, params = self.load()
        return Scheduler(model, params, Prompter(model, self.data, self.stop, self.chat))

    def _uses_chat(self, trained_on_chat: bool | None) -> bool:
        """Whether to use the chat template: as asked, or else as trained, or else if the model has one."""
        arguments = self._arguments
        tokenizer = self.source.tokenizer
        chat: bool | None = arguments.chat
        if arguments.image:
            if chat is False:
                raise InputError("--image needs the chat template. Leave out --no-chat.")
            if not Processor.of(tokenizer):
                raise InputError(f"--image is of no use to {arguments.model}, which takes no pictures.")
            return True
        if chat is None:
            chat = bool(tokenizer.chat_template) if trained_on_chat is None else trained_on_chat
        if chat and not tokenizer.chat_template:
            raise InputError(f"{arguments.model} has no chat template. Leave out --chat.")
        return chat
