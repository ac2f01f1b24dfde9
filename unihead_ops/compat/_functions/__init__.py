"""Other libraries' plain Python functions that do the work of one of our operators.

forms.py says what they compute, replacement.py confirms that and builds the fast function, and
rerouting.py gets one class to call it.
"""
