"""From files and frames to numbers. `tables` is the way in."""
