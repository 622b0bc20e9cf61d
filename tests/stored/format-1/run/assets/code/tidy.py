def strip(batch):
    return [[token.strip() for token in each] for each in batch]
