"""Neural Monkey's spellings, mapped to today's. Lower layers import only the tables in `names`."""

__all__: list[str] = []
