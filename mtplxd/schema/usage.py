"""The `usage` and `timings` objects of a reply."""

from pydantic import BaseModel, Field


class PromptTokensDetails(BaseModel):
    """The part of a prompt that the prefix cache had."""

    cached_tokens: int = 0


class CompletionTokensDetails(BaseModel):
    """The part of a reply that is thinking, with its markers."""

    reasoning_tokens: int = 0


class ContextDrafts(BaseModel):
    """N-gram drafts from the context, counted apart from the drafter's."""

    drafted: int = 0
    accepted: int = 0


class Usage(BaseModel):
    """A request's token counts. Entry i of a list counts the drafter's drafts at depth i + 1."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    prompt_tokens_details: PromptTokensDetails = Field(default_factory=PromptTokensDetails)
    completion_tokens_details: CompletionTokensDetails = Field(
        default_factory=CompletionTokensDetails
    )
    drafted_by_depth: list[int] = Field(default_factory=list)
    accepted_by_depth: list[int] = Field(default_factory=list)
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    context_drafts: ContextDrafts = Field(default_factory=ContextDrafts)

    def count_round(self, source: str, depth: int, accepted: int) -> None:
        if source == "context":
            self.context_drafts.drafted += depth
            self.context_drafts.accepted += accepted
        elif source == "head":
            for counts in (self.drafted_by_depth, self.accepted_by_depth):
                counts += [0] * (depth - len(counts))
            for index in range(depth):
                self.drafted_by_depth[index] += 1
                self.accepted_by_depth[index] += index < accepted
            self.accepted_draft_tokens += accepted
            self.rejected_draft_tokens += depth - accepted


class Timings(BaseModel):
    """A request's speeds, which leave out loading and warm-up."""

    prefill_tokens_per_second: float = 0.0
    decode_tokens_per_second: float = 0.0
    time_to_first_token_seconds: float = 0.0
