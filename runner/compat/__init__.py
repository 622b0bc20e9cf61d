"""Neural Monkey's spellings. Lower layers consult its tables, which import nothing of theirs."""

__all__: list[str] = []
