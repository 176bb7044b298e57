"""warploom inside other frameworks: torch's SDPA, Hugging Face transformers, and ring attention."""
