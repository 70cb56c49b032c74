"""Loading is half of a tiny run, and most of that is the probe. Runs of one model share what the probe found.

The weights are still read, and the adapters made, for every run. tests/models/ loads without this.
"""

import contextlib
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

from fstep.models import loading, probe

_FOUND = {}


@contextlib.contextmanager
def shared_probes():
    build, find = loading.build, probe.find_capabilities

    def sharing(source, config, lora=None, **options):
        mesh, how = options.get("mesh"), options.get("execution")
        if source.trust or (how and how.compile):  # the probe's modules would hold their code, or compiled graphs
            return build(source, config, lora, **options)
        layout = mesh and (mesh.axes, mesh.exact)
        settings = [options.get(name) for name in ("head", "packed", "device")]
        generation = Path(source.base, "generation_config.json")  # the modules hold it too
        settings += [repr(source.token_rows), len(source.tokenizer), generation.is_file() and generation.read_bytes()]
        key = source.fingerprint(), repr(replace(config, name="-")), lora, layout, how and how.precision, *settings

        def once(*arguments):
            if key not in _FOUND:
                _FOUND[key] = find(*arguments)
            return _FOUND[key]

        with mock.patch.object(probe, "find_capabilities", once):
            return build(source, config, lora, **options)

    with mock.patch.object(loading, "build", sharing):
        yield
