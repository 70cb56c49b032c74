"""Runs one check on a tiny checkpoint of every family or multimodal wrapper that the installed transformers has.

adapters: default LoRA gives every factor a gradient, and plain peft gives the same loss and gradients.
wrappers: a multimodal checkpoint trains on text without its towers, and shares adapters with peft both ways.
pictures: with pictures, SFT gives the loss and gradients of a plain loop with the processor, and sampling its tokens.
exports: full, adapter and merged exports, of reward models too, load by their cards' code and give the trained loss.
mixtures: with its experts on two ranks, SFT gives a plain loop's gradients, and a replay holds the sampler's routing.
"""

import argparse
import os
import sys

from tests.sweeps import adapters, exports, forking, mixtures, pictures, wrappers

SWEEPS = {
    "adapters": (adapters.check, adapters.FAMILIES),
    "wrappers": (wrappers.check, wrappers.FAMILIES),
    "pictures": (pictures.check, pictures.FAMILIES),
    "exports": (exports.check, exports.FAMILIES),
    "mixtures": (mixtures.check, mixtures.FAMILIES),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", choices=SWEEPS)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a model_type (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the families to run at once")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    arguments = parser.parse_args()
    sys.exit(forking.main(parser, *SWEEPS[arguments.sweep], arguments))
