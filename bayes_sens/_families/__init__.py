"""One folder for each kind of incomplete data; `model.py` states its equations."""
