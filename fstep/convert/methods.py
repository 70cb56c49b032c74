"""The rules for objectives. They read TRL's names, on whose trainers Axolotl, LLaMA-Factory and ms-swift build."""

import re
from typing import NoReturn, get_args

from fstep.convert import training
from fstep.convert.draft import Draft
from fstep.errors import InputError
from fstep.objectives.config import DpoLoss

_NORMALIZATIONS = {"dapo": "token", "bnpo": "token", "cispo": "token", "grpo": "sequence", "dr_grpo": "constant"}
_LACKING = {
    "ld_alpha": "LD-DPO",
    "use_weighting": "WPO",
    "sync_ref_model": "a reference that follows the policy",
    "seq_kd": "sequence-level distillation",
    "chord_sft_dataset": "CHORD",
}


def choose(draft: Draft, method: str, names: str) -> None:
    """Set the objective for a method, by TRL's name for it. `names` are the keys that chose it. The batch is set."""
    draft.refuse_any(_LACKING)
    if method in ("sft", "reward"):
        draft.put("objective.kind", method, names)
    elif method == "kto":
        draft.put("objective.kind", "kto", names)
        if (loss := draft.get("loss_type", str)) not in (None, "kto"):
            draft.refuse(f"KTO with the loss {loss}", "loss_type")
        draft.leave("loss_type", "it is KTO's own loss")
        draft.carry("objective.beta", "beta", float)
    elif method in ("dpo", "orpo", "simpo", "cpo"):
        draft.put("objective.kind", "dpo", names)
        _preference(draft, method, names)
    elif method in ("grpo", "rloo"):
        draft.put("objective.kind", "grpo", names)
        _grpo(draft, method)
    elif method in ("gkd", "distillation"):
        draft.put("objective.kind", "distill", names)
        _distill(draft)
    elif method == "ppo":
        by_hand("ppo", "its PPO")
    else:
        draft.refuse(f"the method {method}", names)


def by_hand(kind: str, what: str) -> NoReturn:
    """Refuse a config for a method that fstep has in a form whose settings do not correspond."""
    raise InputError(f"the settings of {what} do not correspond to fstep's. Start from: fstep init {kind}")


def _preference(draft: Draft, method: str, names: str) -> None:
    losses = [method] if method in ("orpo", "simpo") else draft.words("loss_type") or ["sigmoid"]
    if method == "cpo" and losses != ["simpo"]:
        draft.refuse("CPO", names)
    if len(losses) == 2 and losses[1] == "sft":
        weights = draft.numbers("loss_weights") or [1.0, 1.0]
        if weights[0] == 1:
            draft.put("objective.sft_weight", weights[-1], "loss_type loss_weights")
            del losses[1]
    if len(losses) > 1 or losses[0] not in get_args(DpoLoss):
        draft.refuse(f"the preference loss {' + '.join(losses)}", "loss_type")
    draft.put("objective.loss", losses[0], "loss_type")
    draft.carry("objective.beta", "beta", float)
    draft.carry("objective.sft_weight", "rpo_alpha", float)
    if losses == ["simpo"]:
        draft.carry("objective.gamma", "simpo_gamma", float)
        draft.carry("objective.sft_weight", "cpo_alpha", float)
    elif losses == ["discopop"]:
        draft.carry("objective.tau", "discopop_tau", float)
    elif losses == ["orpo"] and draft.source.trainer != "LLaMA-Factory":
        draft.differs("", "ORPO's SFT term covers the chosen answer here. In TRL's trainer it covers the prompt too")
    if losses == ["sigmoid"] and draft.is_on("label_smoothing") and draft.source.trainer == "TRL":
        draft.differs("label_smoothing", "TRL's sigmoid loss now ignores it, so objective.label_smoothing is left at 0")


def _grpo(draft: Draft, method: str) -> None:
    loss = draft.need("loss_type", str)
    if loss not in _NORMALIZATIONS:
        draft.refuse(f"the policy loss {loss}", "loss_type")
    if draft.given("teacher_model_name_or_path"):
        draft.refuse("GRPO with a teacher", "teacher_model_name_or_path")
    estimator = draft.get("advantage_estimator", str) or method
    if estimator not in ("grpo", "rloo"):
        draft.refuse(f"the advantage {estimator}", "advantage_estimator")
    draft.put("objective.baseline", "leave_one_out" if estimator == "rloo" else "mean", "advantage_estimator")
    if estimator == "rloo":
        draft.defaults["scale_rewards"] = "none"
        draft.differs("kl_in_reward", "the KL term is in the loss here, and not in the reward")
    draft.put("objective.normalization", _NORMALIZATIONS[loss], "loss_type")
    is_by_sequence = (draft.get("importance_sampling_level", str) or "token") != "token"
    policy_loss = "cispo" if loss == "cispo" else "gspo" if is_by_sequence else "clipped"
    draft.put("objective.loss", policy_loss, "importance_sampling_level")
    if loss == "cispo":
        draft.to_do("epsilon epsilon_high", "set CISPO's cap on the ratio, which here is 1 + objective.clip_high")
    scaling = draft.get("scale_rewards", object)
    draft.put("objective.scale_rewards", scaling not in (False, "none"), "scale_rewards")
    if scaling == "batch":
        draft.differs("scale_rewards", "advantages are scaled by their group's deviation here, and not the batch's")
    draft.carry("objective.beta", "beta", float)
    draft.carry("objective.max_new_tokens", "max_completion_length", int)
    draft.put("objective.top_k", max(draft.get("top_k", int) or 0, 0), "top_k")
    _rollout(draft)
    _rewards(draft)
    _room_for_completions(draft)


def _rollout(draft: Draft) -> None:
    """Turn their batch, which counts the completions of one update, into the prompts of one rollout."""
    update = draft.ours["train.batch_size"]
    group = draft.count("num_generations")
    rollout = draft.get("generation_batch_size", int) or update
    if draft.given("steps_per_generation"):
        rollout = update // draft.count("gradient_accumulation_steps") * draft.count("steps_per_generation")
    rollout = max(rollout, update)  # smaller ones were all sampled by the same weights
    if rollout % group:
        raise InputError(f"a rollout of {rollout} completions holds no whole groups of {group}. Check --gpus.")
    prompts = rollout // group
    minibatches = min(rollout // update, prompts)
    sizes = "generation_batch_size steps_per_generation"
    draft.put("objective.group_size", group, "num_generations")
    draft.put("train.batch_size", prompts, f"{training.BATCH} global_batch_size {sizes}")
    draft.origins["train.batch_size"].append(f"as {rollout} completions in groups of {group}")
    draft.put("objective.minibatches", minibatches, sizes)
    if minibatches * update != rollout:
        draft.differs(sizes, f"an update had {update} completions. Here it has whole groups, {minibatches} a rollout")
    draft.updates_per_step = max(rollout // update, 1) * draft.count("num_iterations")
    if draft.updates_per_step > 1:
        draft.differs(
            "", f"a step is a whole rollout here, so numbers of steps are divided by {draft.updates_per_step}"
        )


def _rewards(draft: Draft) -> None:
    """Name the rewards. One that was built into their trainer becomes a function for the user to supply."""
    functions = draft.words("reward_funcs")
    sources = [_reward_source(function) for function in functions] + draft.words("reward_model_name_or_path")
    if missing := [function for function in functions if re.fullmatch(r"\w+", function)]:
        draft.to_do("reward_funcs", f"define or import {', '.join(missing)} in rewards.py. See docs/rl.md")
    if not sources:
        sources = ["rewards.py:reward"]
        draft.to_do("", "the config names no reward. Define one in rewards.py, or set objective.environment")
    weights = draft.numbers("reward_weights") or [1.0] * len(sources)
    if len(weights) != len(sources):
        raise InputError(f"reward_weights has {len(weights)} weights for {len(sources)} rewards.")
    pairs = zip(sources, weights, strict=True)
    rewards = [source if weight == 1 else {"source": source, "weight": weight} for source, weight in pairs]
    draft.put("objective.rewards", rewards, "reward_funcs reward_model_name_or_path reward_weights")


def _reward_source(function: str) -> str:
    if "/" in function:  # a reward model
        return function
    module, _, name = function.rpartition(".")
    return f"{module.replace('.', '/') or 'rewards'}.py:{name}"


def _room_for_completions(draft: Draft) -> None:
    """Set the longest sequence. Their limit is on the prompt alone."""
    names = "max_prompt_length max_length"
    if prompt := draft.get(names, int):
        draft.put("data.max_length", prompt + draft.ours["objective.max_new_tokens"], f"{names} max_completion_length")


def _distill(draft: Draft) -> None:
    sampled = draft.need("lmbda", float)
    if sampled not in (0, 1):
        draft.refuse("GKD's mix of sampled and given answers", "lmbda")
    if not draft.given("teacher_model_name_or_path"):
        draft.refuse("distillation without a teacher's own weights")
    draft.carry("objective.teacher", "teacher_model_name_or_path", str)
    beta = draft.need("beta", float)
    divergence = {0.0: "forward_kl", 1.0: "reverse_kl"}.get(beta, "jsd")
    draft.put("objective.divergence", divergence, "beta")
    if divergence == "jsd":
        draft.put("objective.jsd_weight", beta, "beta")
    if sampled:
        draft.put("objective.max_new_tokens", draft.need("max_completion_length", int), "max_completion_length lmbda")
        draft.leave("sft_alpha", "sampled answers have no SFT term")
    else:
        draft.leave("lmbda max_completion_length", "the rows' own answers are trained on, and nothing is sampled")
        draft.carry("objective.sft_weight", "sft_alpha", float)
