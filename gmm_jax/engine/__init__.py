"""Run any solver from many starts on any source of rows: the loop, its programs and its rules."""
