"""Byte-pair merges from a vocabulary that only ranks its tokens."""


def merges_of(ranks: dict[str, float]) -> list[tuple[str, str]]:
    """Every way to make a token from two others, the token of lowest rank first."""
    found = [
        (rank, token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return [(left, right) for _, left, right in sorted(found, key=lambda item: (item[0], ranks[item[1]]))]
