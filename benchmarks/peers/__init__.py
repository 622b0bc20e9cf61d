"""`runner` against other toolkits, on the same data, model, batch and threads."""
