"""What a cluster has to achieve."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Targets:
    first_token_s: float = 1.0
    first_token_s_per_prompt_token: float = 0.008
    gap_s: float = 0.25
    good_share: float = 0.9
    """Of requests that must have their first token in time, and no longer gap."""

    def are_met(self, good_share: float) -> bool:
        return round(good_share - self.good_share, 9) >= 0

    def first_token_due_s(self, prompt_tokens: int) -> float:
        return self.first_token_s + prompt_tokens * self.first_token_s_per_prompt_token
