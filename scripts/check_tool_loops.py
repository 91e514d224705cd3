"""Has openai-agents and the `anthropic` package each finish a task of two dependent calls.

    mtplxd serve --model HuggingFaceTB/SmolLM3-3B --port 8000
    uv run --no-project --with openai-agents --with anthropic scripts/check_tool_loops.py

It passes if both calls are right, the answer is, drafts are accepted, and each turn finds the whole
of the turn before it in the prefix cache. Decoding is greedy, and thinking is off.
"""

import argparse
import sys

import agents
import anthropic
import httpx2
import openai

RULES = "You help in a warehouse. Use the tools, one call at a time."
TASK = "Look up which part order 1042 is for. Then look up how many of that part are in stock."
CALLS, ANSWER = [("find_order", 1042), ("count_stock", "KX-73")], "418"
made = []


def find_order(number: int) -> str:
    """Give the code of the part that an order is for."""
    made.append(("find_order", number))
    return "KX-73" if number == 1042 else "There is no such order."


def count_stock(part: str) -> str:
    """Give the number in stock of the part with this code."""
    made.append(("count_stock", part))
    return ANSWER if part == "KX-73" else "There is no such part."


def with_openai_agents(url, replies):
    async def keep(response):
        await response.aread()
        replies.append(response.json())

    http = httpx2.AsyncClient(event_hooks={"response": [keep]}, trust_env=False, timeout=600)
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http)
    agent = agents.Agent(
        name="Clerk",
        instructions=RULES,
        tools=[agents.function_tool(find_order), agents.function_tool(count_stock)],
        model=agents.OpenAIResponsesModel("mtplxd", client),
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=200, parallel_tool_calls=False, reasoning={"effort": "none"}
        ),
    )
    return agents.Runner.run_sync(agent, TASK, max_turns=5).final_output


def with_anthropic(url, replies):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=url, api_key="unused", http_client=http)
    for message in client.beta.messages.tool_runner(
        model="mtplxd",
        max_tokens=200,
        max_iterations=5,
        system=RULES,
        messages=[{"role": "user", "content": TASK}],
        tools=[anthropic.beta_tool(find_order), anthropic.beta_tool(count_stock)],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        thinking={"type": "disabled"},
        extra_body={"temperature": 0},
    ):
        replies.append(message.to_dict())
    return "".join(block.text for block in message.content if block.type == "text")


def check(client, url):
    """What went wrong, if anything did."""
    replies, history, accepted, missed = [], 0, 0, False
    made.clear()
    answer = client(url, replies)
    print(f"{client.__name__}: {made}, {answer!r}")
    for reply in replies:
        usage = reply["usage"]
        apart = usage.get("cache_read_input_tokens", 0)
        prompt = usage["input_tokens"] + apart
        cached = apart or usage.get("input_tokens_details", {}).get("cached_tokens", 0)
        kept = usage["accepted_draft_tokens"] + usage["context_drafts"]["accepted"]
        print(
            f"  {cached} of {prompt} cached, {usage['output_tokens']} written, {kept} drafts "
            f"accepted, {reply['timings']['decode_tokens_per_second']:.1f} tokens a second"
        )
        missed |= cached < history
        # A reply's last token is sampled, and never goes through the model.
        history, accepted = prompt + usage["output_tokens"] - 1, accepted + kept
    checks = {
        "the calls are wrong": made == CALLS,
        "the answer is wrong": ANSWER in answer,
        "no draft was accepted": accepted > 0,
        "a turn read its history again": not missed,
    }
    return [fault for fault, passed in checks.items() if not passed]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    url = parser.parse_args().url
    faults = [fault for each in (with_openai_agents, with_anthropic) for fault in check(each, url)]
    print("\n".join(["FAILED", *faults]) if faults else "ok")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
