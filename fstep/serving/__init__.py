"""OpenAI's protocol on fstep's sampler, for `fstep serve`, `fstep chat` and `objective.agent`.

A request is parsed in `protocol`, becomes tokens in `prompts`, and is answered through a `Choice` for each sample.
Only `http` needs a web framework.
"""
