"""What tokens cost on a device that is paid by the hour."""


def cost_per_million_tokens(per_hour: float | None, tokens_per_s: float | None) -> float | None:
    return per_hour * 1e6 / 3600 / tokens_per_s if per_hour and tokens_per_s else None
