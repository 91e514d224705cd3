"""Sampling parameters: the request's, else the settings', else the model's, else OpenAI's."""

from collections.abc import Mapping
from math import inf
from typing import Any

from mtplxd.engine.request import SamplingParams
from mtplxd.errors import RequestError
from mtplxd.schema.base import GenerationRequest
from mtplxd.settings import Settings

_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def model_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The values of generation_config.json that a request could have given."""
    defaults: dict[str, Any] = dict(_NEUTRAL)
    for name in _NEUTRAL.keys() & generation_config.keys():
        try:
            value = getattr(GenerationRequest.parse({name: generation_config[name]}), name)
        except RequestError:
            continue
        if value is not None:
            defaults[name] = value
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    # A model card's penalty is meant for sampling. Temperature 0 still gives the likeliest tokens.
    if generation_config.get("penalize_only_sampling") is True:
        defaults["when_greedy"] = {"presence_penalty": 0.0}
    if isinstance(for_code := generation_config.get("for_code"), dict):
        defaults["for_code"] = model_defaults({**generation_config, "for_code": None, **for_code})
    if isinstance(suppressed := generation_config.get("suppress_tokens"), list):
        defaults["suppressed"] = [token for token in suppressed if type(token) is int]
    return defaults


def choose_sampling(
    body: GenerationRequest, settings: Settings, defaults: Mapping[str, Any], vocab_size: int
) -> SamplingParams:
    given = {
        name: value
        for source in (settings, body)
        for name in _NEUTRAL
        if (value := getattr(source, name, None)) is not None
    }
    values = {name: defaults[name] for name in _NEUTRAL} | given
    if values["temperature"] == 0:
        values |= defaults.get("when_greedy", {}) | given
    if not 0 < values["top_k"] < vocab_size:
        values["top_k"] = 0
    # Both leave only the likeliest token, and dividing by such a temperature would overflow.
    if values["top_p"] < 1e-6 or 0 < values["temperature"] < 1e-5:
        values |= {"temperature": 0.0, "top_p": 1.0}
    seed = None if body.seed is None else body.seed % 2**64
    banned = {token: -inf for token in defaults.get("suppressed", ()) if 0 <= token < vocab_size}
    return SamplingParams(**values, logit_bias=body.logit_bias | banned, seed=seed)
