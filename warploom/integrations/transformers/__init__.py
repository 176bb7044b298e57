"""warploom as an attention implementation of Hugging Face transformers."""

# transformers treats a name with "flash" or "sdpa" in it as one of its own.
NAME = "warploom"


def register_with_transformers() -> None:
    """Make `attn_implementation="warploom"` valid for transformers' models. It may be called again."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("this needs transformers 5: install warploom's `transformers` extra") from error
    from warploom.integrations.transformers import hooks
    from warploom.integrations.transformers.attention import attention
    from warploom.integrations.transformers.masks import make_mask

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    hooks.install()
