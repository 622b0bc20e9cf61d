"""The run folder: its layout, its record of the experiment, and its weights."""
