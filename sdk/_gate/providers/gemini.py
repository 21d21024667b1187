"""Gemini's generateContent API."""

from killcord._gate.providers.api import Api
from killcord._gate.reading import Reading
from killcord._gate.values import Json, count, dig, objects


def _read(reading: Reading, reply: Json) -> None:
    reading.identify(reply.get("modelVersion"), reply.get("responseId"))
    for candidate in objects(reply.get("candidates")):
        for part in objects(dig(candidate, "content", "parts")):
            reading.wrote(part.get("text"))
            if tool := dig(part, "functionCall", "name"):
                reading.calls(len(reading.tools), tool, dig(part, "functionCall", "args"))
        reading.finish(candidate.get("finishReason"), "MAX_TOKENS")
    reading.finish(dig(reply, "promptFeedback", "blockReason"), "")
    if isinstance(usage := reply.get("usageMetadata"), dict):
        prompt, tools, answer, thoughts = (
            count(usage.get(f"{key}TokenCount")) or 0 for key in ("prompt", "toolUsePrompt", "candidates", "thoughts")
        )
        cached = usage.get("cachedContentTokenCount")
        reading.used(prompt + tools, answer + thoughts, cache_read_tokens=cached, reasoning_tokens=thoughts)


APIS = (
    Api(
        r"/[^/]+:(?:generateContent|streamGenerateContent)",
        ["contents"],
        "gcp.gemini",
        "generate_content",
        _read,
        caps=[
            ("generationConfig", "maxOutputTokens"),
            ("generationConfig", "max_output_tokens"),
            ("generation_config", "max_output_tokens"),
            ("generation_config", "maxOutputTokens"),
        ],
        choices=[
            ("generationConfig", "candidateCount"),
            ("generationConfig", "candidate_count"),
            ("generation_config", "candidate_count"),
        ],
    ),
)
