"""Field aliases: the fields and special values of llama.cpp, Ollama, vLLM and LM Studio."""

from collections.abc import Iterable
from typing import Any

from mtplxd.errors import RequestError

UNSUPPORTED = "this value is not supported; leave the field out"

_ALIASES = {
    "max_tokens": ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"),
    "n": ("n_cmpl",),
    "stop": ("stop_sequences",),
    "repetition_penalty": ("repeat_penalty",),
    "thinking_budget": ("reasoning_budget", "thinking_token_budget", "thinking_budget_tokens"),
}
_NESTED_BUDGETS = (("thinking", "budget_tokens"), ("reasoning", "max_tokens"))
_OFF: tuple[object, ...] = (False, "", [], {})  # False equals 0
_NEW_THREAD = {"type": "create"}  # Anthropic's. Such a request holds the whole conversation.

# Fields that would change the answer, and the values that would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "function_call": ("none", "auto", ""),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "web_search_options": (False,),  # An empty object turns it on.
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(
        (
            *("audio", "functions", "background", "conversation"),
            *("adapters", "lora", "chat_template", "use_beam_search", "min_tokens", "bad_words"),
            *("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"),
            *("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"),
            *("n_indent", "post_sampling_probs", "grammar", "structured_outputs"),
            *("guided_regex", "guided_choice", "guided_grammar", "no_repeat_ngram_size"),
            *("documents", "images", "template", "moderation", "background_options"),
            *("container", "mcp_servers", "compaction"),
        ),
        _OFF,
    ),
}


def resolve_aliases(given: dict[str, Any], refused: Iterable[str]) -> dict[str, Any]:
    """A body in OpenAI's fields. Raises for a field that cannot be honoured, or is `refused`."""
    options = given.get("options")  # Ollama's
    sources = (options, given) if isinstance(options, dict) else (given,)
    data = {key: value for each in sources for key, value in each.items() if value is not None}
    for name, aliases in _ALIASES.items():
        for alias in aliases:
            if alias in data:
                data.setdefault(name, data.pop(alias))
    _special_values(data)
    _format(data)
    _thinking(data)
    for name, harmless in (_UNSUPPORTED | dict.fromkeys(refused, _OFF)).items():
        if name in data and data[name] not in harmless:
            raise _unsupported(name)
    if data.get("thread", _NEW_THREAD) != _NEW_THREAD:
        problem = "this server keeps no threads; send the whole conversation."
        raise RequestError.at("thread", problem, "thread_not_found")
    if data.get("best_of", 1) not in (1, data.get("n")):
        raise _unsupported("best_of")
    for window in ("repeat_last_n", "repetition_context_size"):  # The penalty counts all the text.
        if data.get(window, -1) != -1 and data.get("repetition_penalty", 1) != 1:
            raise _unsupported(window)
    return data


def as_given(name: str, given: dict[str, Any]) -> str:
    """The name by which the caller gave a field."""
    names = [n for n in (name, *_ALIASES.get(name, ())) if given.get(n) is not None]
    for outer, inner in _NESTED_BUDGETS if name == "thinking_budget" else ():
        if isinstance(given.get(outer), dict) and inner in given[outer]:
            names.append(f"{outer}.{inner}")
    return next(iter(names), name)


def _unsupported(name: str) -> RequestError:
    return RequestError.at(name, f"{UNSUPPORTED}.", "unsupported_parameter")


def _special_values(data: dict[str, Any]) -> None:
    for name in ("max_tokens", "max_completion_tokens"):
        if data.get(name) in (-1, -2):  # no limit, and the whole context
            del data[name]
    if data.get("seed") == -1:  # a random one
        del data["seed"]
    if data.get("repeat_last_n") == 0:
        data["repetition_penalty"] = 1
    pairs = data.get("logit_bias")
    if isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs):
        data["logit_bias"] = {str(token): bias for token, bias in pairs}
    if isinstance(biases := data.get("logit_bias"), dict):
        data["logit_bias"] = {key: -100 if bias is False else bias for key, bias in biases.items()}
    if (count := data.get("n_probs")) and "logprobs" not in data:
        chat = "messages" in data
        data |= {"logprobs": True, "top_logprobs": count} if chat else {"logprobs": count}
    if data.get("tool_choice") == "any":
        data["tool_choice"] = "required"


def _format(data: dict[str, Any]) -> None:
    schema = data.get("json_schema", data.get("guided_json", ""))
    if data.get("format") == "json" or isinstance(data.get("format"), dict):  # Ollama's
        schema = data["format"]
    match data.get("structured_outputs"):
        case {"json": wanted} if wanted is not None:
            schema = wanted
            del data["structured_outputs"]
        case {"json_object": True}:
            schema = "json"
            del data["structured_outputs"]
    match data.get("response_format"):
        case {"type": "json_object" | "json_schema", "schema": dict(wanted)}:
            schema = wanted
        case {"type": "json_object" | "json_schema"}:
            return
    if schema == "json":
        data["response_format"] = {"type": "json_object"}
    elif schema not in ("", False):
        data["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}


def _thinking(data: dict[str, Any]) -> None:
    switches = [data.get(name) for name in ("thinking", "enable_thinking", "think")]
    if isinstance(reasoning := data.get("reasoning"), dict):
        switches.append(reasoning.get("enabled"))
        if reasoning.get("effort") is not None:
            data.setdefault("reasoning_effort", reasoning["effort"])
    if isinstance(data.get("think"), str):  # Ollama's levels
        data.setdefault("reasoning_effort", data["think"])
    for outer, inner in _NESTED_BUDGETS:
        if isinstance(data.get(outer), dict) and data[outer].get(inner) is not None:
            data.setdefault("thinking_budget", data[outer][inner])
    if data.get("thinking_budget") == 0:
        switches.append(False)
    switch = next((value for value in switches if isinstance(value, bool | dict)), None)
    if isinstance(switch, bool):
        data["thinking"] = {"type": "enabled" if switch else "disabled"}
