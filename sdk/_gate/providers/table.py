"""Which API a request is for, and whose it is."""

import re

from killcord._gate.providers import anthropic, gemini, openai
from killcord._gate.providers.api import Api

APIS = (*openai.APIS, *anthropic.APIS, *gemini.APIS)

PROVIDERS = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.x.ai": "x_ai",
    "api.perplexity.ai": "perplexity",
    "api.together.xyz": "together",
    "api.fireworks.ai": "fireworks",
    "api.cerebras.ai": "cerebras",
    "openrouter.ai": "openrouter",
}
"""By the end of the host's name. Prices differ between providers of one model."""

_PATHS = re.compile("(?:{})/?$".format("|".join(f"({api.path})" for api in APIS)))
_MODEL_IN_PATH = re.compile(r"/(?:deployments|models|tunedModels|endpoints)/([^/:]+)[/:]")


def api_at(path: str) -> Api | None:
    match = _PATHS.search(path)
    return APIS[match.lastindex - 1] if match and match.lastindex else None


def provider_at(host: str) -> str | None:
    return next((name for suffix, name in PROVIDERS.items() if host.endswith(suffix)), None)


def model_in(path: str) -> str | None:
    match = _MODEL_IN_PATH.search(path)
    return match[1] if match else None
