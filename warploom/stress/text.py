"""A user's text, made safe to show."""


def printable(text: str) -> str:
    """With an escape such as `\\x1b` for each character that a terminal or a picture would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
