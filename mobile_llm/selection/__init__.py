"""Pick what a model runs on, and load it there.

loader          the front door: select, compile, load; takes over after a failure
selector        the order in which targets are tried, and the reason for the one taken; last_choice remembers it
budget          whether a program's buffers fit
selftest        whether its kernels are right; crash_sentinel guards against a driver that reboots the phone
autotune        which target is fastest, by timing
effort          which of this work is done at a start, and which is left to the background
"""
