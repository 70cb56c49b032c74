"""Fine-tune a real model in your own loop."""

import fstep

model, params = fstep.models.load("HuggingFaceTB/SmolLM2-135M-Instruct")
rows = [{"prompt": f"The double of {n} is", "completion": f" {2 * n}."} for n in range(12)]
order = fstep.data.Order(fstep.data.load(rows, model.tokenizer), batch_size=4)

step = fstep.accumulate(fstep.objectives.sft(model), donate=True)
state = fstep.init(params, fstep.optim.AdamW(lr=5e-5), clip_norm=1.0)
while state.cursor.epoch < 1:
    window, cursor = order.window(state.cursor)
    state, metrics = step(state, model.microbatches(window, tokens=1024), cursor=cursor)
    print(metrics["step"], metrics["loss"])

fstep.models.export(model, state.params, "doubler")
