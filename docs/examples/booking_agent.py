"""An agent on the openai client, for scripts/configs/agent.toml. It finds out the day of a booking."""

from openai import OpenAI

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TRIES = 3


def find_day(client, model, question):
    """Return the day, or None, and how many calls that took."""
    messages = [{"role": "system", "content": "You read restaurant bookings."}, *question]
    for calls in range(1, TRIES + 1):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        named = [day for day in DAYS if day in reply.content]
        if len(named) == 1:
            return named[0], calls
        messages += [reply, {"role": "user", "content": "Name the day of that booking, and nothing else."}]
    return None, TRIES


def agent(base_url, api_key, model, prompt, answer):
    """Play one episode. The right day is worth 1 at the first try, and less at each further one."""
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        day, calls = find_day(client, model, prompt)
    return (day == answer) / calls
