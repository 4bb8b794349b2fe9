"""The search past local optima, for one model or a grid of them."""
