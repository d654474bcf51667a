"""A whole attention layer: its model, its step and its projections."""
