"""An agent that goes on, retries, calls in parallel and rewrites its history. It waits at random, up to $DELAY."""

import asyncio
import os
import random
import ssl

import openai

_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them takes longer than a tiny model's episode


def client_for(base_url, api_key):
    http = openai.DefaultHttpxClient(verify=_NO_CERTIFICATES)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http)


async def play(base_url, api_key, model, prompt, calls):
    """Each answer is added to `calls`, as its prompt's tokens and its own."""
    http = openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)

    async def ask(*messages, n=1):
        answer = await client.chat.completions.create(
            model=model, messages=messages, n=n, extra_body={"return_token_ids": True}
        )
        calls.extend((answer.prompt_token_ids, choice.token_ids) for choice in answer.choices)
        return answer.choices[-1].message

    async def pause():
        await asyncio.sleep(random.SystemRandom().random() * float(os.environ.get("DELAY", 0)))

    def user(text):
        return {"role": "user", "content": text}

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
        opening = {"role": "system", "content": "please answer yes or no " * 4}, user(prompt)
        await pause()
        await ask(*opening)
        plan = await ask(*opening)
        await pause()
        asides = await asyncio.gather(
            ask(*opening, plan, user("one")), ask(*opening, plan, user("two")), ask(user("three"), n=2)
        )
        await pause()
        summary = user(" ".join(str(len(aside.content)) for aside in asides))
        await asyncio.gather(ask(opening[0], summary), ask(*opening, plan, user("one"), asides[0], summary))
    return float(sum(sum(tokens) for _, tokens in calls) % 7)


async def agent(base_url, api_key, model, prompt):
    return await play(base_url, api_key, model, prompt, [])
