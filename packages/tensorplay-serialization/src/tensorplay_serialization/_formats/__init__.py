"""The built-in formats. A module here offers its own in a tuple named ``FORMATS``.

All are imported on the first save or load, so they import NumPy and the like only on use.
"""
